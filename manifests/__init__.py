"""What is stored: schemas, settings, hashes and generations. Never imports JAX."""

"""Makes JAX functions faster with generated, measured kernels."""

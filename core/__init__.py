"""The compiler and the online engine."""

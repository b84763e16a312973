"""Putting generated code into a program and running it."""

"""Measuring: the parent's proxy, the child's loop and the protocol between them."""

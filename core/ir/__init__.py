"""The graph of a program and the expressions that groups are written in."""

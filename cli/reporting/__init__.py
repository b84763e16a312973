"""The HTML page of `autotune report`."""

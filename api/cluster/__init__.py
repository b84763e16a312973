"""Tuning on a Dask cluster."""

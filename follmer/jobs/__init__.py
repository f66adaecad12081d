"""Answering a table of any length from file to file, in this process or on a Dask cluster."""

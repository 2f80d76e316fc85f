"""Running cases on a Dask cluster."""

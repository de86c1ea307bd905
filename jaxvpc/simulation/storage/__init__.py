"""Replicates on disk, as Parquet folders."""

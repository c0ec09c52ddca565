"""Writes stored series to safetensors or Parquet files, for `rolltap export`."""

"""Reads files of prompts: text, JSON, JSON Lines, CSV, TSV and Parquet."""

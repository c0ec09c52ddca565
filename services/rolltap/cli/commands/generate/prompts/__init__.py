"""Reads files of prompts: text, JSON, JSON Lines, CSV and TSV."""

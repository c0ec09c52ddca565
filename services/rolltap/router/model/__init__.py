"""The served model's tokenizer and config."""

"""The models that the tests use. SGLang tries these first, and imports its hundreds of others only for another."""

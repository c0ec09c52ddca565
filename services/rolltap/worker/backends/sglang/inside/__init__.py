"""Runs in SGLang's scheduler process on each rank."""

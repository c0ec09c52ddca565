"""Anthropic's dialect: the Messages API and its token count."""

"""OpenAI's routes: chat completions, completions, Responses and models."""

"""vLLM's dialect: the routes that its server has beyond OpenAI's."""

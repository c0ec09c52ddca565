"""OpenAI's dialect: chat completions, completions, Responses and models, with vLLM's and SGLang's extra fields."""

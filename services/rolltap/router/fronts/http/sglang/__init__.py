"""SGLang's dialect: /generate, /abort_request, and sgl-router's routes for workers."""

"""SGLang's dialect: /generate, the server's control routes, and sgl-router's routes for workers."""

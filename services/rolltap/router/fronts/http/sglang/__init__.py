"""SGLang's /generate, and sgl-router's routes for workers."""

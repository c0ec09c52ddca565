"""The HTTP front: OpenAI's, SGLang's and Miles's routes, translated to the same core as the gRPC fronts."""

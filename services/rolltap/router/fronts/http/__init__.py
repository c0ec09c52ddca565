"""The HTTP front: OpenAI's, SGLang's and Miles's routes, translated to the same generator as the gRPC fronts."""

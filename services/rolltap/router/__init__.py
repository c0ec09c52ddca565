"""The router. Data flows one way: a front, then the generator, the fleet and an engine adapter."""

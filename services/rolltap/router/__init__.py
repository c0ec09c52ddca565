"""The router. Data flows one way: a front, then the core, the fleet and an engine adapter."""

"""The rules for a generation request's options, which the router and the worker both apply."""

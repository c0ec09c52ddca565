"""Stubs generated from protos/rolltap/v1 by `make stubs`."""

"""Constraints on a rollout's text, in a form that does not depend on the engine."""

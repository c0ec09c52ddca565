"""Runs a recorded rollout through a trainer's model, and says where it parts from the sampler."""

from rolltap.audit._audit import audit, audit_session
from rolltap.audit._report import Audit, Cause, Comparison

__all__ = ["Audit", "Cause", "Comparison", "audit", "audit_session"]

"""Runs a recorded rollout through a trainer's model, and says where it parts from the sampler."""

from rolltap.audit._audit import audit
from rolltap.audit._labelled import audit_labelled
from rolltap.audit._report import Audit, Cause, Comparison, LeftOut
from rolltap.audit._session import audit_session
from rolltap.audit._weight_check import weight_check

__all__ = ["Audit", "Cause", "Comparison", "LeftOut", "audit", "audit_labelled", "audit_session", "weight_check"]

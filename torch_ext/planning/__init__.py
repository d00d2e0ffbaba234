"""A training step of any number of ranks, costed and checked in one process. The manual is docs/plans.md."""

from .planner import plan
from .result import Plan
from .timing import Hardware

__all__ = ["Hardware", "Plan", "plan"]

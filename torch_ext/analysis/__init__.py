"""Compute and communication of an N-rank job, measured in one process. The manual is docs/counting.md."""

from .analyzer import analyze
from .collective import Collective
from .dry import dry_run
from .report import Report

__all__ = ["Collective", "Report", "analyze", "dry_run"]

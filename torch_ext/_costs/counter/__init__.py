"""Counts FLOPs at the dispatcher."""

"""Looks into jobs from outside. It imports no torch, which alone would take most of its two seconds."""

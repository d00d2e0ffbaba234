"""Finds or compiles the C++ module. setup.py imports this package without torch."""

"""Chooses and connects the engine that carries a group's traffic between hosts."""

"""Collectives as values, and as ops in the graphs of torch's tracers and compilers."""

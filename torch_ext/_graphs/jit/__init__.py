"""Lets torch.jit.trace, and the FLOP counters built on it, see collectives."""

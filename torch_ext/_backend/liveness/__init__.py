"""Which ranks are still there, and the stores that outlive them. `survival` builds on it."""

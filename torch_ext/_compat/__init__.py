"""The private names of torch that several parts use, and how torch is patched."""

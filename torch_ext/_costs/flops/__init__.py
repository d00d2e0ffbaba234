"""fvcore's interface to the counter of `analyze`. The manual is docs/counting.md."""

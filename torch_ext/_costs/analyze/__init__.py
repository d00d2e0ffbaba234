"""The report of one call of a model. The manual is docs/counting.md."""

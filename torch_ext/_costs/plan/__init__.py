"""A training step of any number of ranks, costed and checked. The manual is docs/plans.md."""

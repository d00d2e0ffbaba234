"""Going on without some ranks. docs/design.md has the protocol, and why it never yields two groups."""

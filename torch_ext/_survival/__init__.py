"""Going on without some ranks. docs/survival.md has the protocol, and why it never yields two groups."""

from torch_ext._survival.world import shrink as shrink

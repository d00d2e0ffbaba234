"""The commands of ``python -m torch_ext``."""

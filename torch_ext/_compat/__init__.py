"""Every private name of torch that we use, and every branch on its version, in a small module per subject.

``import torch`` loads this package, so it imports nothing itself. tests/test_compat.py says which names a
new torch lacks. It can tell that best of a name written in full, as in ``dist.ProcessGroup._get_backend``.
"""

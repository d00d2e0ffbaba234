"""Runs the command line."""

import sys

from torch_ext._cli.main import main

if __name__ == "__main__":
    sys.exit(main())

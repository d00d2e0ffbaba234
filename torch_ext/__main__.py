"""Runs the command line."""

import sys

if __name__ == "__main__":
    if sys.argv[1:2] == ["status"]:  # It must answer sooner than torch imports.
        from torch_ext._cli.status import command as status

        sys.exit(status.main(sys.argv[2:]))
    from torch_ext._cli.main import main

    sys.exit(main())

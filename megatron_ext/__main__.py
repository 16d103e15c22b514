"""`python -m megatron_ext` is `foresight`, for launchers that want a module."""

import sys

from .cli.main import main

if __name__ == "__main__":
    sys.exit(main())

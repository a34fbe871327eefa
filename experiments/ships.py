"""`python -m experiments.ships`, the same as `fbua ships`."""

import sys

from fbua_jax.cli import main

if __name__ == "__main__":
    main(["ships", *sys.argv[1:]])

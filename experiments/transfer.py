"""`python -m experiments.transfer`, the same as `fbua transfer`."""

import sys

from fbua_jax.cli import main

if __name__ == "__main__":
    main(["transfer", *sys.argv[1:]])

"""`python -m quantizer`, which is also what torchrun starts."""

import sys

from quantizer import cli

if __name__ == "__main__":
    sys.exit(cli.main())

"""`python -m farhand`, the same as `farhand`."""

import sys

from farhand._cli import main

if __name__ == "__main__":
    sys.exit(main())

"""``python -m sb3_trust.zoo`` is the ``sb3-trust`` command."""

import sys

from sb3_trust.zoo.cli import main

if __name__ == "__main__":
    sys.exit(main())

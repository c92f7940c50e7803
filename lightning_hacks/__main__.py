import sys

from lightning_hacks.cli import main

if __name__ == "__main__":
    sys.exit(main())

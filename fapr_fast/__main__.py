import sys

from fapr_fast.cli import main

if __name__ == "__main__":
    sys.exit(main())

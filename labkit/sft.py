"""`accelerate launch --config_file FILE -m labkit.sft`, or `python -m labkit.sft` for one process."""

import sys

from labkit.cli.training import sft as main

if __name__ == "__main__":
    sys.exit(main())

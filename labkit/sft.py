"""`accelerate launch --config_file FILE -m labkit.sft`, or `python -m labkit.sft` for one process."""

import sys
from collections.abc import Sequence

from labkit.training import options, startup


def main(argv: Sequence[str] | None = None) -> int:
    return startup.main(options.sft_parser(), "labkit.training.trainer", argv)


if __name__ == "__main__":
    sys.exit(main())

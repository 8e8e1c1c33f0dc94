"""Fine-tune with expert parallelism: `-m labkit.expert_sft` after accelerate, torchrun or python."""

import sys

from labkit.cli.training import expert_sft as main

if __name__ == "__main__":
    sys.exit(main())

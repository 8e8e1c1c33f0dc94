"""Fine-tune with expert parallelism: `-m labkit.expert_sft` after accelerate, torchrun or python."""

import sys

from labkit.training import options, startup

if __name__ == "__main__":
    sys.exit(startup.main(options.expert_parser(), "labkit.training.experts.trainer"))

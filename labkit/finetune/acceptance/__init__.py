"""`labkit verify --gpu`: the acceptance run, which proves labkit on this machine's cards. docs/gpus.md describes it.

Each part is a module whose function `checks(rig)` lists its checks. This file imports no torch.
"""

# The most valuable part comes first.
PARTS = ("codes", "trainers", "ranks", "experts", "planner", "ladder", "scripts")

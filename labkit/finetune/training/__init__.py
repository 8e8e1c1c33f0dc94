"""A fine-tuning run: one configuration and one sequence of stages, under TRL's loop or the expert loop."""

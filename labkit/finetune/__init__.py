"""The fine-tuning application, behind `labkit.sft` and `labkit.expert_sft`: data, models, the two loops and merging."""

"""Fine-tuning: data, models, the trainer and its report."""

"""From a file of examples to batches of masked tokens."""

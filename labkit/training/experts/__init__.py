"""Expert parallelism: the experts stay where they are, and the tokens travel."""

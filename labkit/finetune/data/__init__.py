"""Turn a file of examples into batches of tokens, each marked with whether it carries loss."""

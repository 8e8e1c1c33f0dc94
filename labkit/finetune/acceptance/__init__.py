"""The acceptance run."""

"""Load a model, and adapt it."""

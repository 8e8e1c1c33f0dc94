"""Notebooks in, grades out. Nothing here knows any one lab."""

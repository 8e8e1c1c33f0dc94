"""Build, hand out and run the notebooks. Nothing here knows any one lab."""

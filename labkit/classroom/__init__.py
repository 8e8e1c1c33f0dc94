"""The classroom application: build the notebooks, hand them out, grade them, and keep the grades of a term."""

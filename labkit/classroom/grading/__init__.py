"""Grade students' notebooks, and keep a term's grades in one folder."""

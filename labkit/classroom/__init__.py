"""Build the notebooks, hand them out, keep them up to date, and grade them."""

import sys

# nbformat imports jsonschema, which imports this optional package to check IRIs. That import takes over two seconds, in
# each of the grader's processes, and a notebook's schema has no IRIs. None makes Python treat the package as absent.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]

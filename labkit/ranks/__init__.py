"""Start, watch and stop worker processes, and count their traffic."""

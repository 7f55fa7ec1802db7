"""Finding this host's workers, keeping the state of each, and judging how they ended."""

"""Everything that exists only to make training on a CPU fast."""

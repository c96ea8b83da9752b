"""The samplers of an index's records."""

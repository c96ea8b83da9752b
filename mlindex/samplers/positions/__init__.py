"""The samplers of positions in any dataset."""

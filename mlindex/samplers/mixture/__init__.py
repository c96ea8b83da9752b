"""A mix of any samplers."""

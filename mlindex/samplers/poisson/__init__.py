"""Poisson sampling, for differentially private training."""

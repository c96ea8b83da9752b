"""Samplers from configs: the registry, keys and templates."""

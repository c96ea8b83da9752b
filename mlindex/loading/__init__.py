"""From a sampler to the training loop."""

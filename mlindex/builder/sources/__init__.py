"""The way of each source through a build, from what was given to its entry in the root."""

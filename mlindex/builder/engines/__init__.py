"""Where a build's tasks run."""

"""A reader for each kind of manifest, and for data in memory."""

"""Work that is larger than memory: pieces, tasks, spills and lookups, on these cores or on Ray."""

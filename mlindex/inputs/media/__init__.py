"""Media as a source: a record for each picture, sound or video."""

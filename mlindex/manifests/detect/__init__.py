"""All guessing about manifests: formats, dialects and headers."""

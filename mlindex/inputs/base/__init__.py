"""What detection and every format build on: inputs, options, text, bad rows and manifests."""

"""Chapter: pointwise."""

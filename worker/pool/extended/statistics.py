"""Chapter: statistics."""

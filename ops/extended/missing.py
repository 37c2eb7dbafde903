"""Chapter: missing."""

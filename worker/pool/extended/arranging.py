"""Chapter: arranging."""

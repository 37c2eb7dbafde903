"""File formats, through their usual libraries."""

"""Files on a pool: each task reads and writes its own part."""

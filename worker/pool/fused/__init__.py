"""A pool's ops as nodes for `worker.fusion`."""

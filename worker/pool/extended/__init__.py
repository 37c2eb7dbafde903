"""How the ops in `ops/extended` run on a pool."""

"""Second copies of a pool's values, and bringing them back."""

"""Gradients: the tape, the backward pass and what is built on them."""

"""Optimisers, whose state lies with their variables and can be checkpointed."""

from farhand.optim._optimizer import SGD, Adam

__all__ = ["SGD", "Adam"]

"""Runs chains of row-wise ops tile by tile, so that what is used only inside a chain is never stored."""

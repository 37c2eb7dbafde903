"""Traced functions: symbols, graphs, the engines that rewrite them and the plans that run them."""

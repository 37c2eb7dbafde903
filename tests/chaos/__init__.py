"""Random programs on real workers, under random faults, checked against NumPy. `python -m chaos` runs a long soak."""

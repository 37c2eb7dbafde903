"""The ops behind NumPy's functions beyond the standard, by the chapters of `farhand._numpy`."""

"""What xarray would hand to NumPy or SciPy, done where the tensors live. Loaded when xarray first meets one."""

from farhand._xarray import detours

detours.install()

"""NumPy's functions that the Array API standard lacks, with NumPy's names and parameters. Loaded on first use.

A chapter's `__all__` is offered both as `fh.f` and as `np.f`. Its `TRANSLATIONS` are for names, such as "sum" or
"linalg.norm", whose function in `fh` takes other parameters or lives in another module. They serve `np.f`, and those
calls of `fh.f` that only NumPy's parameters fit.
"""

from collections.abc import Callable
from typing import Any

from farhand._numpy import arranging, missing, pointwise, standard, statistics

_CHAPTERS = (arranging, missing, pointwise, statistics)

PUBLIC: dict[str, Any] = {name: getattr(chapter, name) for chapter in _CHAPTERS for name in chapter.__all__}
TRANSLATIONS: dict[str, Callable[..., Any]] = PUBLIC | {
    name: function for chapter in (standard, *_CHAPTERS) for name, function in chapter.TRANSLATIONS.items()
}
UFUNC_METHODS = pointwise.UFUNC_METHODS

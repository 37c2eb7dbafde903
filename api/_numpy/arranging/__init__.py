"""Making, joining, splitting and indexing arrays, and products, signals and polynomials."""

from collections.abc import Callable
from typing import Any

from farhand._namespace import pad
from farhand._numpy.arranging import arrays, editing, grids, joining, makers, polynomials, products, views, linear_algebra
from farhand._numpy.arranging.applying import apply_along_axis, apply_over_axes, vectorize
from farhand._numpy.arranging.arrays import array, asanyarray, ascontiguousarray, asfortranarray, copy, shape, ndim, size
from farhand._numpy.arranging.bits import packbits, unpackbits
from farhand._numpy.arranging.calculus import gradient, trapezoid, unwrap
from farhand._numpy.arranging.diagonals import diagonal, trace, diagflat, diag, identity, tri, tril_indices, triu_indices, tril_indices_from, triu_indices_from, diag_indices, diag_indices_from, mask_indices
from farhand._numpy.arranging.editing import delete, insert, resize, compress, extract
from farhand._numpy.arranging.grids import indices, fromfunction, ix_, logspace, geomspace
from farhand._numpy.arranging.joining import concatenate, hstack, vstack, dstack, column_stack, append, block
from farhand._numpy.arranging.polynomials import polyval, polyadd, polysub, polymul, polydiv, polyder, polyint, poly, roots, vander, polyfit
from farhand._numpy.arranging.products import dot, inner, vdot, outer, kron, cross
from farhand._numpy.arranging.signals import convolve, correlate, bartlett, blackman, hamming, hanning, kaiser
from farhand._numpy.arranging.splitting import array_split, split, vsplit, hsplit, dsplit
from farhand._numpy.arranging.views import transpose, swapaxes, rollaxis, ravel, atleast_1d, atleast_2d, atleast_3d, flipud, fliplr, rot90

__all__ = ['append', 'apply_along_axis', 'apply_over_axes', 'array', 'array_split', 'asanyarray', 'ascontiguousarray', 'asfortranarray', 'atleast_1d', 'atleast_2d', 'atleast_3d', 'bartlett', 'blackman', 'block', 'column_stack', 'compress', 'concatenate', 'convolve', 'copy', 'correlate', 'cross', 'delete', 'diag', 'diag_indices', 'diag_indices_from', 'diagflat', 'diagonal', 'dot', 'dsplit', 'dstack', 'extract', 'fliplr', 'flipud', 'fromfunction', 'geomspace', 'gradient', 'hamming', 'hanning', 'hsplit', 'hstack', 'identity', 'indices', 'inner', 'insert', 'ix_', 'kaiser', 'kron', 'logspace', 'mask_indices', 'ndim', 'outer', 'packbits', 'poly', 'polyadd', 'polyder', 'polydiv', 'polyfit', 'polyint', 'polymul', 'polysub', 'polyval', 'ravel', 'resize', 'rollaxis', 'roots', 'rot90', 'shape', 'size', 'split', 'swapaxes', 'trace', 'transpose', 'trapezoid', 'tri', 'tril_indices', 'tril_indices_from', 'triu_indices', 'triu_indices_from', 'unpackbits', 'unwrap', 'vander', 'vdot', 'vectorize', 'vsplit', 'vstack']
TRANSLATIONS: dict[str, Callable[..., Any]] = {'arange': makers.arange,'asarray': arrays.asarray,'einsum': products.einsum,'einsum_path': products.einsum_path,'eye': makers.eye,'full': makers.full,'full_like': makers.full_like,'linspace': grids.linspace,'meshgrid': grids.meshgrid,'ones': makers.ones,'ones_like': makers.ones_like,'polynomial.polynomial.polygrid2d': polynomials.polygrid2d,'polynomial.polynomial.polyval2d': polynomials.polyval2d,'reshape': views.reshape,'stack': joining.stack,'take': editing.take,'take_along_axis': editing.take_along_axis,'zeros': makers.zeros,'zeros_like': makers.zeros_like,"empty": makers.zeros, "empty_like": makers.zeros_like, "pad": pad,**linear_algebra.TRANSLATIONS,}

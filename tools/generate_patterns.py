"""Generates the table of ops that ends docs/pools.md. With --check, only reports whether it is out of date."""

from __future__ import annotations

import argparse
import inspect
import sys
from collections import defaultdict
from pathlib import Path

import farhand as fh
from farhand.ops import in_place, sharding
from farhand.ops.base import REGISTRY, Op
from farhand.worker.execution import files, user_code  # noqa: F401 - they register ops
from farhand.worker.storage import promises, variables

PAGE = Path(__file__).resolve().parent.parent / "docs" / "pools.md"
MARK = "<!-- `make reference` writes the rest of this page. -->\n"

# For an op, what else users write to get it. A function that is made of several ops is under the one that moves most.
SPELLINGS = {
    "identity": "meshgrid nn.identity_n kaiser",
    "copy": "x.copy() array asanyarray ascontiguousarray asfortranarray",
    "view": "x.view(dtype)",
    "add": "nn.bias_add polyadd polysub",
    "subtract": "diff ediff1d gradient",
    "multiply": "linalg.cross linalg.outer cross kron outer polyder polydiv polyint polyval ufunc.outer",
    "special.digamma": "special.psi",
    "zeros": "empty empty_like zeros_like",
    "full": "full_like ones ones_like",
    "arange": "fft.fftfreq fft.rfftfreq "
    "bartlett blackman diag_indices diag_indices_from fromfunction hamming hanning indices tri",
    "matmul": "corrcoef cov linalg.matrix_power tensordot vecdot dot inner linalg.multi_dot vdot matvec vecmat",
    "sum": "linalg.matrix_norm linalg.vector_norm linalg.norm trapezoid",
    "linalg.svd": "linalg.lstsq linalg.pinv polyfit",
    "linalg.svdvals": "linalg.matrix_rank linalg.cond",
    "fft.fft": "fft.fftn fft.ifftn fft.fft2 fft.ifft2",
    "fft.rfft": "fft.ihfft fft.rfftn fft.rfft2",
    "fft.irfft": "fft.hfft fft.irfftn fft.irfft2",
    "corners": "print(x)",
    "index": "x[a:b] x[i] unstack array_split dsplit hsplit split vsplit",
    "gather": "x[indices] x[mask] linalg.diagonal linalg.trace compress diagonal extract trace",
    "take": "take_along_axis place",
    "assign": "x[key]=y diag diagflat insert copyto fill_diagonal put put_along_axis putmask",
    "add_in_place": "x+=y",
    "broadcast_to": "broadcast_arrays",
    "concat": "append block column_stack concatenate dstack hstack resize vstack",
    "repeat": "tile delete tril_indices tril_indices_from triu_indices triu_indices_from",
    "unique": "unique_all unique_counts unique_inverse unique_values unique intersect1d setdiff1d setxor1d union1d",
    "sort": "sort_complex",
    "argsort": "lexsort",
    "nonzero": "argwhere flatnonzero mask_indices piecewise",
    "searchsorted": "digitize",
    "quantile": "median nanmedian nanpercentile nanquantile percentile",
    "bin_edges": "histogram_bin_edges",
    "bincount": "histogram2d histogramdd",
    "mean": "average",
    "max": "ptp amax",
    "any": "trim_zeros",
    "remainder": "ravel_multi_index unravel_index divmod",
    "eye": "identity",
    "linspace": "geomspace logspace",
    "cumulative_sum": "unwrap cumsum",
    "cumulative_prod": "vander cumprod",
    "linalg.inv": "linalg.tensorinv",
    "linalg.solve": "linalg.tensorsolve",
    "linalg.eigvals": "roots",
    "flip": "fliplr flipud rot90",
    "permute_dims": "rollaxis swapaxes transpose",
    "reshape": "atleast_1d atleast_2d atleast_3d ix_ ravel",
    "map_blocks": "apply_along_axis vectorize",
    "sqrt": "emath.sqrt",
    "log": "emath.log emath.log2 emath.log10 emath.logn",
    "acos": "emath.arccos emath.arcsin emath.arctanh",
    "pow": "emath.power",
    "mosaic": "fft.fftshift fft.ifftshift pad roll",
    "sliding_dot": "convolve correlate poly polymul",
    "random.unit": "rng.random rng.uniform",
    "random.standard_normal": "rng.normal",
    "random.integers": "rng.integers",
    "random.permutation": "rng.permutation rng.choice rng.shuffle",
    "all": "allclose array_equal array_equiv real_if_close",
    "min": "amin",
    "atan2": "angle",
    "round": "around",
    "trunc": "fix",
    "frexp.0": "frexp",
    "modf.0": "modf",
    "equal": "isclose iscomplex isneginf isposinf isreal",
    "where": "select",
    "random.draw": "rng.gamma rng.poisson rng.*",
    "ufunc.accumulate": "ufunc.accumulate",
    "ufunc.at": "ufunc.at",
    "ufunc.reduce": "ufunc.reduce",
    "ufunc.reduceat": "ufunc.reduceat",
    "load_surveyed": "open_dataset",
    "variable": "Variable",
    "Variable.assign": "v.assign",
    "assign_add": "v.assign_add",
    "assign_sub": "v.assign_sub",
    "scatter_add": "v.scatter_add",
    "Variable.__setitem__": "v[key]=y",
    "Variable.update": "v*=y",
    "read": "v.read",
}
# Ops that only serve others, or that another's spelling stands for.
UNLISTED = {
    *(REGISTRY[name] for name in ("pick", "element", "move", "moving", "rolling", "scatter", "store_code")),
    *(REGISTRY[name] for name in ("view_joined", "view_parted")),
    *in_place.IN_PLACE.values(),
    *(REGISTRY[name] for name in ("locate_file", "look_into_dataset", "survey_files")),
    *(REGISTRY[name] for name in ("bin_index", "complex_of", "frexp.1", "modf.1", "require", "special.i0", "within")),
    *(variables.add_rows, variables.decay_and_add, variables.destroy, variables.rehearse, variables.update_items),
    *(*promises.PREPARING, promises.agree, promises.commit, promises.vote),
}
# Functions of `fh` that compute nothing on a tensor's blocks.
NOT_OPS = """
    __array_namespace_info__ asarray broadcast_shapes can_cast connect custom_gradient device fetch finfo from_dlpack
    function grad iinfo isdtype load_plugin not_differentiable register_device register_engine register_gradient
    register_op result_type value_and_grad apply_over_axes ndim shape size iscomplexobj isrealobj
"""


def functions() -> set[str]:
    """The public functions on arrays, each under one name."""
    found = {name for name in fh.__all__ if inspect.isfunction(getattr(fh, name))}
    found -= {name for name in found if (own := getattr(fh, name).__name__) != name and own in found}
    for chapter in ("emath", "fft", "linalg", "nn", "special"):
        found |= {f"{chapter}.{name}" for name in getattr(fh, chapter).__all__ if name not in found}
    return found - set(NOT_OPS.split())


def names_of(op: Op, public: set[str]) -> list[str]:
    return [op.name] * (op.name in public) + SPELLINGS.get(op.name, "").split()


def omissions(public: set[str]) -> list[str]:
    """The functions and ops that the table would leave out, and the spellings that have no op."""
    listed = {name for op in REGISTRY.values() for name in names_of(op, public)}
    nameless = {op.name for op in REGISTRY.values() if not names_of(op, public) and op not in UNLISTED}
    return sorted((public - listed) | nameless | (SPELLINGS.keys() - REGISTRY.keys()))


def table(public: set[str]) -> str:
    groups: dict[sharding.Pattern, set[str]] = defaultdict(set)
    for op in REGISTRY.values():
        groups[sharding.pattern_of(op)].update(names_of(op, public))
    special = {name for name in public if name.startswith("special.")}
    rows = ["| Pattern | How it runs | Ops |", "|---|---|---|"]
    for name, pattern in sharding.PATTERNS.items():
        names = groups[pattern] - special | {"special.*"} if special <= groups[pattern] else groups[pattern]
        if names:
            rows.append(f"| {name} | {pattern.description} | {', '.join(f'`{each}`' for each in sorted(names))} |")
    return "\n".join(rows) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if the page is out of date")
    check, public = parser.parse_args().check, functions()
    if missing := omissions(public):
        print(f"Account for these in tools/{Path(__file__).name}:", *missing, sep="\n  ", file=sys.stderr)
        return 1
    page = PAGE.read_text(encoding="utf-8")
    wanted = page[: page.index(MARK)] + MARK + "\n" + table(public)
    if not check:
        PAGE.write_text(wanted, encoding="utf-8")
    elif page != wanted:
        print(f"docs/{PAGE.name} is out of date. Run: make reference", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

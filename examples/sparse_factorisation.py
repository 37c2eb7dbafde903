"""Implicit steps of the heat equation, with a SciPy sparse factorisation that stays on a worker.

    python examples/sparse_factorisation.py [--size N] [--steps N]

SuperLU's factors cannot be pickled, and need not be: the client holds a handle to them. Each solve's result feeds the
next without a wait.
"""

import argparse

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import farhand as fh

WORKER = "/job:worker/task:0"


def factorise(size):
    """The LU factors of one backward Euler step on a square grid."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    return splu(sparse.csc_array(sparse.eye_array(size * size) + sparse.kronsum(line, line)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=60, help="cells along each side")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    if options.size < 2:
        parser.error("the grid needs at least two cells along each side")
    cells = options.size**2

    with fh.LocalCluster({"worker": 1}) as cluster, fh.connect(cluster):
        factors = fh.call(factorise, options.size, device=WORKER, keep=True)
        heat = fh.zeros(cells, device=WORKER)
        for _ in range(options.steps):
            heat = fh.call(lambda lu, b: lu.solve(b), factors, heat + 1, device=WORKER)
        entries = fh.call(lambda lu: lu.nnz, factors, device=WORKER).item()
        result = heat.numpy()

    local, expected = factorise(options.size), np.zeros(cells)
    for _ in range(options.steps):
        expected = local.solve(expected + 1)
    np.testing.assert_allclose(result, expected)
    print(f"{options.steps} solves with {entries:,} entries kept on the worker: the peak is {result.max():.3f}")


if __name__ == "__main__":
    main()

"""Heat spreading through a square plate that is split over several workers, checked against NumPy.

    python examples/heat_equation.py [--workers N] [--size N] [--steps N]

Each worker holds a strip of rows, with one extra row above and one below: its halo. Before each step the halos are
filled from the neighbouring strips. Those rows go from worker to worker, and the client waits only for the final plate.
"""

import argparse
import itertools

import numpy as np

import farhand as fh

RATE = 0.2  # Diffusivity * dt / dx**2. The scheme is stable up to 0.25.


def diffuse(u):
    """Advances all but the outermost cells by one step, in place. `u` is a tensor or a NumPy array."""
    u[1:-1, 1:-1] += RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


def simulate(plate, devices, steps):
    """The plate after that many steps, without its top and bottom rows, which never change."""
    cuts = np.linspace(1, len(plate) - 1, len(devices) + 1, dtype=int)
    strips = [
        fh.asarray(plate[start - 1 : stop + 1], device=device)
        for device, (start, stop) in zip(devices, itertools.pairwise(cuts), strict=True)
    ]
    for _ in range(steps):
        for upper, lower in itertools.pairwise(strips):
            upper[-1] = lower[1]  # A write runs where its target lives, so only this row travels.
            lower[0] = upper[-2]
        for strip in strips:
            diffuse(strip)
    return np.concatenate(fh.fetch([strip[1:-1] for strip in strips]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--size", type=int, default=120, help="cells along each side")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if not 1 <= options.workers <= options.size - 2:
        parser.error("there must be at least one worker, and an inner row of the plate for each")

    plate = np.zeros((options.size, options.size))
    hot = slice(options.size // 4, -options.size // 4)
    plate[hot, hot] = 100.0

    with fh.LocalCluster({"worker": options.workers}) as cluster, fh.connect(cluster) as ctx:
        result = simulate(plate, ctx.devices("/job:worker"), options.steps)

    for _ in range(options.steps):
        diffuse(plate)
    np.testing.assert_array_equal(result, plate[1:-1])
    print(f"{options.steps} steps on {options.workers} workers: the hottest cell is at {result.max():.3f}, as in NumPy")


if __name__ == "__main__":
    main()

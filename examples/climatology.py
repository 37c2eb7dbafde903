"""A climatology from files to files, with xarray on a pool of workers.

    python examples/climatology.py [--workers N] [--years N] [--degrees N]

It makes a Zarr store of daily temperatures, packed into 16 bits and with gaps. The workers read it, and write the
monthly means, the smoothed anomalies and their global mean. The client holds the coordinates and nothing else, until
it checks the results against xarray on NumPy. It needs `pip install "farhand[xarray,zarr]"`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

WARMING = 0.3  # Kelvin a year, so that a few years show it.
PACKING = {"dtype": "int16", "scale_factor": np.float32(0.01), "add_offset": np.float32(273.15), "_FillValue": -32768}


def make_record(path, years, degrees):
    """Seasons, weather and a trend, with a sea that has no data and one reading in a hundred lost."""
    rng = np.random.default_rng(0)
    lat, lon = np.arange(degrees / 2 - 90, 90, degrees), np.arange(0, 360, degrees)
    days = pd.date_range("2001-01-01", f"{2000 + years}-12-31")
    latitude = np.deg2rad(lat, dtype=np.float32)[:, None]
    age = np.arange(len(days), dtype=np.float32)[:, None, None] / 365.25
    kelvin = 3 * rng.standard_normal((len(days), len(lat), len(lon)), np.float32)
    kelvin += 255 + 45 * np.cos(latitude) - 15 * np.sin(latitude) * np.cos(2 * np.pi * age) + WARMING * age
    kelvin[rng.integers(0, 100, kelvin.shape, np.uint8) == 0] = np.nan
    kelvin[:, : len(lat) // 4, : len(lon) // 4] = np.nan
    record = xr.Dataset({"temperature": (("time", "lat", "lon"), kelvin)}, {"time": days, "lat": lat, "lon": lon})
    record.to_zarr(path, consolidated=False, encoding={"temperature": {**PACKING, "chunks": (32, len(lat), len(lon))}})


def departures(temperature):
    """Each month's normal, and each day's anomaly. It is plain xarray, whichever library holds the data."""
    months = temperature.groupby("time.month")
    normal = months.mean()
    return normal, months - normal


def products(normal, anomaly):
    return {
        "normal": normal,
        "smoothed": anomaly.rolling(time=31, center=True, min_periods=20).mean(),
        "global": anomaly.weighted(np.cos(np.deg2rad(anomaly.lat))).mean(["lat", "lon"]),
    }


def main():
    import zarr

    import farhand as fh  # Only here, so that benchmarks/climatology.py can run the rest where there is only Dask.

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--years", type=int, default=3)
    parser.add_argument("--degrees", type=float, default=6, help="the side of a cell")
    options = parser.parse_args()
    if options.workers < 1 or options.years < 1 or not 0 < options.degrees <= 90:
        parser.error("there must be at least one worker and one year, and a cell's side must be up to 90 degrees")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_record(folder / "daily.zarr", options.years, options.degrees)

        with fh.LocalCluster({"worker": options.workers}, data_dirs=[folder]) as cluster, fh.connect(cluster) as ctx:
            pool = ctx.pool()
            temperature = fh.open_dataset("daily.zarr", device=pool).temperature
            results = products(*departures(temperature))
            for name, result in results.items():
                fh.save(f"{name}.zarr", result.data)
            print(f"{temperature.nbytes:,} bytes on {options.workers} workers, with gathers: {pool.stats().gathers}")
            print(f"The client received {ctx.stats().bytes_received:,} bytes")
            yearly = results["global"].groupby("time.year").mean().as_numpy()

        temperature = xr.load_dataset(folder / "daily.zarr", consolidated=False).temperature
        for name, wanted in products(*departures(temperature)).items():
            np.testing.assert_allclose(zarr.open_array(folder / f"{name}.zarr")[...], wanted, atol=2e-3)

    for year, kelvin in yearly.to_series().items():
        print(f"{year}: the global anomaly is {kelvin:+.2f} K, as in NumPy")


if __name__ == "__main__":
    main()

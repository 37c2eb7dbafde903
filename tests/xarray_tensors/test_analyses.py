"""What a scientist does with xarray gives the same on a pool as on NumPy, and brings no data to the client."""

import functools
import html
import pkgutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import farhand as fh
from farhand._xarray import detours, writing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for slices with too few numbers.


@functools.cache
def weather():
    """Fourteen months on a small grid, with gaps and with one cell that has no data."""
    rng = np.random.default_rng(0)
    coords = {
        "time": pd.date_range("2000-01-01", periods=107, freq="4D"),
        "lat": np.linspace(-60, 60, 6),
        "lon": np.arange(8) * 45.0,
    }
    values = rng.normal(280, 5, (107, 6, 8))
    values[rng.random(values.shape) < 0.1] = np.nan
    values[:, 2, 3] = np.nan
    rain = rng.integers(0, 9, values.shape, np.int16)
    return xr.Dataset({"t": (list(coords), values), "rain": (list(coords), rain)}, coords)


def on(device, dataset):
    return dataset.copy(data={name: fh.asarray(x.values, device=device) for name, x in dataset.items()})


@pytest.fixture(scope="module", params=[{"split_bytes": 0, "blocks": 4}, {"split_bytes": 4096}], ids=["split", "mixed"])
def pool(request, shared_ctx):
    return shared_ctx.pool(**request.param)


def area(d):
    return np.cos(np.deg2rad(d.lat))


def filled(d):
    return d.t.fillna(280)


def anomaly(x, key):
    return x.groupby(key) - x.groupby(key).mean()


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def sparse(d):
    """Its cells have from none to ten readings, at the start of the record."""
    kept = np.arange(107)[:, None, None] < np.arange(48).reshape(6, 8) % 11
    return d.t.where(kept).assign_coords(time=np.arange(107.0))


def places():
    return {
        "lat": xr.DataArray([-60, -12, 3.3, 24, 70, np.nan], dims="place"),
        "lon": xr.DataArray([0, 90, 301, 67.5, 10, 10], dims="place"),
    }


def stations(d):
    return {"lat": xr.DataArray([1, 4, 4], dims="station"), "lon": xr.DataArray([7, 0, 2], dims="station")}


FITTED = ["polyfit_coefficients", "polyfit_residuals"]
SIMPLE = ["sum", "mean", "std", "var", "min", "max", "median", "count"]
ANALYSES = {
    **{name: lambda d, name=name: getattr(d, name)("time") for name in [*SIMPLE, "cumsum"]},
    **{f"{name} of all": lambda d, name=name: getattr(d, name)() for name in SIMPLE},
    **{f"monthly {name}": lambda d, name=name: getattr(d.t.groupby("time.month"), name)() for name in SIMPLE},
    **{
        f"rolling {name}": lambda d, name=name: getattr(d.rolling(time=7, center=True, min_periods=2), name)()
        for name in SIMPLE
    },
    "sum with min_count": lambda d: d.sum("time", min_count=90),
    "std without skipping": lambda d: d.std("lon", skipna=False, ddof=1),
    "prod": lambda d: (d.t / 280).prod("lat"),
    "cumprod": lambda d: (d.t / 280).cumprod("time"),
    "all and any": lambda d: (d.t > 270).all("lon") | (d.rain == 8).any("lon"),
    "quantile": lambda d: d.quantile([0.1, 0.9], "time"),
    "seasons": lambda d: d.groupby("time.season").mean(),
    "two groupers": lambda d: d.t.groupby(["time.year", "time.season"]).mean(),
    "bins": lambda d: d.groupby_bins("lat", [-90, -20, 20, 50]).mean(),
    "regions": lambda d: d.t.assign_coords(region=(d.lat > 0) + 2 * (d.lon > 100)).groupby("region").mean(),
    "monthly anomaly": lambda d: anomaly(d, "time.month"),
    "standardised": lambda d: d.t.groupby("time.season").map(lambda x: (x - x.mean("time")) / x.std("time")),
    "monthly quantile": lambda d: d.t.groupby("time.season").quantile(0.75),
    "monthly cumsum": lambda d: d.groupby("time.year").cumsum(),
    "first": lambda d: d.groupby("time.month").first(skipna=False),
    "last": lambda d: d.rain.resample(time="QS").last(),
    "resample": lambda d: d.resample(time="MS").mean(),
    "resample with empty bins": lambda d: d.t[:6].resample(time="3D").sum(),
    "upsample": lambda d: d.resample(time="1D").ffill(),
    "rolling in space": lambda d: d.t.rolling(lat=3, lon=2, min_periods=1).mean(),
    "rolling past the ends": lambda d: d.t.rolling(time=300, center=True, min_periods=97).mean(),
    "rolling evenly": lambda d: d.t.astype("float32").rolling(lon=4, center=True).std(ddof=1),
    "rolling argmax": lambda d: d.t.rolling(time=3).argmax(),
    "rolling prod": lambda d: (d.t / 280).rolling(time=3).prod(),
    "windows": lambda d: d.t.rolling(time=9).construct("window", stride=2).sum("window"),
    "weighted windows": lambda d: d.t.rolling(time=3).construct("w").dot(xr.DataArray([0.25, 0.5, 0.25], dims="w")),
    "cumulative": lambda d: d.t.cumulative("time").mean(),
    "coarsen": lambda d: d.coarsen(lat=2, lon=4).mean(),
    "coarsen in time": lambda d: d.coarsen(time=10, boundary="pad").max(),
    "weighted mean": lambda d: d.weighted(area(d)).mean(["lat", "lon"]),
    "weighted std": lambda d: d.t.weighted(area(d)).std("lat"),
    "weighted quantiles": lambda d: d.weighted(area(d)).quantile([0, 0.3, 1], dim=["lat", "lon"]),
    "weighted median of all": lambda d: d.t.weighted(weather().rain > 2).quantile(0.5),
    "weighted median with gaps": lambda d: d.t.weighted(area(d) * (d.lon > d.lon[1])).quantile(
        0.5, dim="lat", skipna=False
    ),
    "where": lambda d: d.where(d.rain > 2),
    "where on a coordinate": lambda d: d.where(d.lat > 0, drop=True),
    "xr.where": lambda d: xr.where(d.t > 280, 1, d.rain),
    "fillna": lambda d: d.t.fillna(d.t.mean("time")),
    "combine_first": lambda d: d.t[:50].combine_first(d.rain[30:]),
    "ffill": lambda d: d.ffill("time"),
    "ffill with a limit": lambda d: d.t.where(d.rain > 4).ffill("lon", limit=2),
    "bfill": lambda d: d.t.astype("float32").where(d.rain > 4).bfill("time", limit=3),
    "interpolate_na": lambda d: d.interpolate_na("time"),
    "interpolate_na with limits": lambda d: d.t.where(d.rain > 3).interpolate_na("time", limit=2, max_gap="17D"),
    "interpolate_na unevenly": lambda d: d.t.astype("float32").isel(lon=[0, 1, 4, 7]).interpolate_na("lon"),
    "interp": lambda d: d.interp(lat=[-70, -60, -12, 0, 60], lon=100),
    "interp in time": lambda d: d.astype("float32").interp(time=pd.date_range("1999-12-30", periods=40)),
    "interp of a line": lambda d: d.isel(lat=0, lon=0).interp(time=pd.date_range("1999-12-30", periods=430)),
    "interp nearest": lambda d: d.interp(lon=[-1, 22.5, 23, 315, np.nan], method="nearest"),
    "interp beyond the ends": lambda d: d.t.interp(lat=[-70, 0, 90], kwargs={"fill_value": "extrapolate"}),
    "interp with fills": lambda d: d.t.interp(lat=[-70, 0, 90], kwargs={"fill_value": (1, 2)}),
    "interp at points": lambda d: d.interp(places()),
    "interp at nearest points": lambda d: d.interp(places(), method="nearest"),
    "interp at points beyond": lambda d: d.t.astype("float32").interp(places(), kwargs={"fill_value": None}),
    "upsample by lines": lambda d: d.t[:9].resample(time="1D").interpolate("linear"),
    "polyfit": lambda d: d.t.polyfit("time", 1, skipna=True),
    "polyfit with residuals": lambda d: d.t.polyfit("lon", 2, skipna=True, full=True).polyfit_residuals,
    "polyfit of few readings": lambda d: sparse(d).polyfit("time", 2, skipna=True, full=True)[FITTED],
    "first without NaNs": lambda d: d.t.groupby("time.month").first(),
    "last without NaNs": lambda d: d.t.resample(time="QS").last(),
    "isel": lambda d: d.isel(time=[5, 3, 3], lat=1, lon=[0, 7]),
    "sel": lambda d: d.sel(time=slice("2000-03", "2000-09")).sel(lat=10, method="nearest"),
    "sel by a mask": lambda d: d.sel(time=d.time.dt.month == 2),
    "points": lambda d: d.isel(stations(d)),
    "isel with a tensor": lambda d: d.t.drop_vars("time").isel(time=d.rain[:, 0, 0].variable, lon=[3, 1]),
    "write to points": lambda d: written(d.t, stations(d), 0),
    "write": lambda d: written(d.t, {"time": slice(3, 9), "lat": 0}, 0),
    "write to lists": lambda d: written(d.t, {"lat": [0, 2], "lon": [1, 5]}, 0),
    "write to lists apart": lambda d: written(d.t, {"time": [7, 2], "lon": [1, 5]}, np.arange(24).reshape(2, 6, 2)),
    "write past a slice": lambda d: written(d.t, {"time": 1, "lat": slice(2), "lon": [1, 5]}, np.tri(2)),
    "shift": lambda d: d.shift(time=3, lon=-1),
    "roll": lambda d: d.roll(lon=4, roll_coords=True),
    "pad": lambda d: d.pad(time=2, mode="reflect"),
    "diff": lambda d: d.diff("time"),
    "differentiate": lambda d: d.t.differentiate("lat"),
    "integrate": lambda d: d.t.integrate("time", datetime_unit="D"),
    "cumulative_integrate": lambda d: d.t.cumulative_integrate("lon"),
    "stack": lambda d: d.stack(cell=["lon", "lat"]),
    "unstack": lambda d: d.stack(cell=["time", "lat"]).isel(cell=slice(3, None)).unstack(),
    "concat": lambda d: xr.concat([d.isel(time=slice(50, None)), d.isel(time=slice(50))], "time").sortby("time"),
    "concat with NumPy": lambda d: xr.concat([d.t, weather().t], "member"),
    "merge": lambda d: xr.merge([d.t[:60], d.rain[40:]], join="outer"),
    "arithmetic aligns": lambda d: d.t[:60] * d.rain[40:] + area(d),
    "reindex": lambda d: d.reindex(lat=[-60, 0, 60]),
    "to_dataarray": lambda d: d.to_dataarray().transpose("lon", ...),
    "ufuncs": lambda d: np.hypot(np.log(d.t), d.rain).clip(6, 9).round(2),
    "astype": lambda d: d.astype("float32"),
    "isin": lambda d: d.rain.isin([1, 2]),
    "zeros_like": lambda d: xr.zeros_like(d),
    "dot": lambda d: xr.dot(filled(d), d.rain, dim="time"),
    "corr": lambda d: xr.corr(d.t, d.rain.astype(float), "time"),
    "cov": lambda d: xr.cov(d.t, d.rain, ["lat", "lon"], weights=area(d)),
    "trend": lambda d: xr.cov(d.t, d.time.dt.dayofyear, "time"),
    "polyval": lambda d: xr.polyval(d.t, xr.DataArray([1, 0.5], {"degree": [0, 1]})),
    "argmax": lambda d: filled(d).argmax("time"),
    "idxmax": lambda d: d.t.idxmax("lon"),
}
# The answer's shape, or a coordinate of it, depends on the data. So a result of a reduction comes to the client.
REDUCED_FIRST = {
    "dropna": lambda d: d.t.stack(cell=["lat", "lon"]).dropna("cell", how="all"),
    "where with drop": lambda d: d.t.where((d.t.mean(["lat", "lon"]) > 280).as_numpy(), drop=True),
    "polyfit without NaNs": lambda d: filled(d).polyfit("time", 1),
    "detrended": lambda d: d.t - xr.polyval(d.time, d.t.polyfit("time", 1).polyfit_coefficients),
    "value at an extreme": lambda d: d.rain.isel(filled(d).argmax(["time"])),
    "idxmin of dates": lambda d: d.idxmin("time").t.dt.dayofyear + d.rain.idxmin("time").dt.dayofyear,
    "idxmax of a line": lambda d: d.t[:, 0, 0].idxmax().dt.dayofyear,
    "polyfit of a line": lambda d: d.t[:, 0, 0].polyfit("time", 2, w=np.arange(1.0, 108)),
    "dates of extremes": lambda d: d.time[filled(d).argmin("time").as_numpy()].dt.dayofyear,
    "equals": lambda d: d.t * d.equals(d.copy(deep=True)),
}
# xarray hands these to NumPy, pandas or SciPy.
ON_THE_CLIENT = {
    "cubic interp": lambda d: filled(d).interp(lat=[0, 10], method="cubic"),
    "interpolate_na by the nearest": lambda d: d.t.interpolate_na("time", "nearest"),
    "groups from data": lambda d: d.t.groupby(d.rain.as_numpy()).mean(),
}
NEED_BOTTLENECK = [ANALYSES[name] for name in ANALYSES if name.startswith(("ffill", "bfill", "interpolate_na"))]


def variables(result):
    return list(result.values()) if isinstance(result, xr.Dataset) else [result]


def assert_same(found, analysis):
    with xr.set_options(use_bottleneck=analysis in NEED_BOTTLENECK):
        found, wanted = found.as_numpy(), analysis(weather())
    tolerance = 1e-5 if any(x.dtype == np.float32 for x in variables(wanted)) else 1e-9
    xr.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
    assert [x.dtype for x in variables(found)] == [x.dtype for x in variables(wanted)]


def traffic(ctx, pool, analysis):
    """Its result, the bytes that came to the client, and the gathers."""
    data = on(pool, weather())
    received, gathers = ctx.stats().bytes_received, sum(pool.stats().gathers.values())
    result = analysis(data)
    ctx.sync()
    return result, ctx.stats().bytes_received - received, sum(pool.stats().gathers.values()) - gathers


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_stays_on_the_pool(shared_ctx, pool, name):
    result, received, gathers = traffic(shared_ctx, pool, ANALYSES[name])
    assert (received, gathers) == (0, 0)
    assert {x.data.device for x in variables(result)} == {pool}
    assert_same(result, ANALYSES[name])


@pytest.mark.parametrize("name", REDUCED_FIRST)
def test_an_analysis_that_must_look_fetches_only_a_reduction(shared_ctx, pool, name):
    result, received, _ = traffic(shared_ctx, pool, REDUCED_FIRST[name])
    assert 0 < received < weather().t.nbytes / 20
    assert_same(result, REDUCED_FIRST[name])


@pytest.mark.parametrize("name", ON_THE_CLIENT)
def test_what_xarray_hands_to_other_libraries_is_right_and_counts_as_a_gather(shared_ctx, pool, name):
    result, _, gathers = traffic(shared_ctx, pool, ON_THE_CLIENT[name])
    assert gathers
    assert_same(result, ON_THE_CLIENT[name])


def test_a_large_array_is_not_fetched_behind_the_users_back(shared_ctx):
    data = on(shared_ctx.pool(split_bytes=0, gather_bytes=1000), weather())
    for read in (lambda x: x.values, lambda x: x.as_numpy(), lambda x: x.interp(lat=0, method="cubic")):
        with pytest.raises(fh.errors.ResourceExhaustedError, match="gather_bytes"):
            read(data.t)
    np.testing.assert_array_equal(data.t.data.numpy(), weather().t)


def test_a_write_to_the_fetched_values_is_refused_and_not_lost(pool):
    x = on(pool, weather()).rain
    with pytest.raises(ValueError, match="read-only"):
        x.values[0] = 99
    x.data[0] = 99
    x.to_numpy()[0] = x.as_numpy().values[0] = 7
    assert (x.values[0] == 99).all()
    x.values = weather().rain.values + 1
    x.values[0] = 5
    assert (x.values[0] == 5).all()


def test_printing_moves_only_what_it_shows(shared_ctx, pool):
    text, received, gathers = traffic(shared_ctx, pool, repr)
    assert (received, gathers, text.count("farhand.Tensor<")) == (0, 0, 2)
    for show in (lambda d: repr(d.t), lambda d: d._repr_html_()):
        text, received, gathers = traffic(shared_ctx, pool, show)
        assert str(pool) in html.unescape(text)
        assert received < weather().t.nbytes / 10 and not gathers


def test_a_small_result_goes_to_pandas_and_to_files(pool, tmp_path):
    found, wanted = (d.groupby("time.season").mean() for d in (on(pool, weather()), weather()))
    pd.testing.assert_frame_equal(found.to_dataframe(), wanted.to_dataframe())
    np.testing.assert_allclose(found.t[0].to_masked_array(), wanted.t[0].to_masked_array())  # As a plot takes it.
    assert float(found.t.max()) == pytest.approx(float(wanted.t.max()))
    packed = {"t": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}}
    for name, write, options in (
        ("a.nc", "to_netcdf", {"engine": "netcdf4", "encoding": packed}),
        ("b.nc", "to_netcdf", {"engine": "h5netcdf"}),
        ("c.zarr", "to_zarr", {"consolidated": False}),
    ):
        getattr(found, write)(tmp_path / name, **options)
        xr.testing.assert_allclose(xr.load_dataset(tmp_path / name), wanted, atol=0.006)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy", "zarr"])
def test_a_result_past_gather_bytes_is_written_in_slabs(shared_ctx, tmp_path, monkeypatch, engine):
    monkeypatch.setattr(writing, "SLAB_BYTES", 5000)
    data, path = on(shared_ctx.pool(split_bytes=0, gather_bytes=1000), weather()), tmp_path / "weather"
    data, wanted = (d.assign(mean=d.t.mean(), wet=d.rain > 4) for d in (data, weather()))
    if engine == "zarr":
        data.isel(time=slice(40)).to_zarr(path, consolidated=False, encoding={"t": {"chunks": (6, 6, 8)}})
        (data.isel(time=slice(40, None))).to_zarr(path, consolidated=False, append_dim="time")
        data[["t"]].isel(time=slice(3, 60), lon=slice(2, 5)).to_zarr(path, consolidated=False, region="auto")
    else:
        # SciPy spoils a file that has both a scalar and an unlimited dimension.
        data.to_netcdf(path, engine=engine, unlimited_dims=[] if engine == "scipy" else ["time"])
    options = {"consolidated": False} if engine == "zarr" else {}
    xr.testing.assert_allclose(xr.load_dataset(path, engine=engine, **options), wanted)


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "var", "std"])
@pytest.mark.parametrize("dim", ["time", "member"])
def test_rolling_over_wide_rows(pool, name, dim):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((23, 5, 520)) < 0.3, np.nan, rng.normal(280, 5, (23, 5, 520)))
    values[7, 2, 9] = np.inf
    data = xr.Dataset({"t": (("time", "member", "cell"), values, {"units": "K"})})
    found, wanted = (getattr(d.t.rolling({dim: 6}, center=True, min_periods=3), name)() for d in (on(pool, data), data))
    xr.testing.assert_allclose(found.as_numpy(), wanted, rtol=1e-9)
    assert (found.name, found.attrs) == (wanted.name, wanted.attrs)


def labelled(d):
    """With attributes, further coordinates, a variable without time, and one whose time comes last."""
    d = d.assign(t=d.t.assign_attrs(units="K"), height=d.rain[0].drop_vars("time"), late=d.t.T > 280)
    coords = {
        "run": 3,
        "step": ("time", np.arange(107) * 7 % 40),
        "zone": (("lat", "lon"), np.arange(48).reshape(6, 8)),
    }
    return d.assign_coords(coords).assign_attrs(title="weather")


MANY_GROUPS = {
    **{name: lambda d, name=name: getattr(d.groupby("step"), name)() for name in [*SIMPLE, "prod", "any"]},
    "first": lambda d: d.drop_vars("height").groupby("step").first(),
    "day of the year": lambda d: anomaly(d.t, "time.dayofyear"),
    "in the middle": lambda d: d.t.transpose("lat", "time", "lon").groupby("step").std(ddof=1, keep_attrs=False),
    "with another dimension": lambda d: d.groupby("step").sum(["lon", "time"], min_count=20),
    "quantiles": lambda d: d.t.groupby("step").quantile([0.1, 0.9]),
    "quantile of a dataset": lambda d: d[["t", "rain"]].groupby("step").quantile(0.9, skipna=False),
    "resample": lambda d: d.resample(time="10D").mean(),
    "resample with empty bins": lambda d: d.rain.resample(time="3D").max(),
    "last": lambda d: d.drop_vars("height").resample(time="10D").last(),
    "bins": lambda d: d.t.groupby_bins("step", np.arange(3, 50)).mean(),
    "two groupers": lambda d: d.t.groupby(["time.year", "step"]).mean(),
    "cells": lambda d: d[["t", "height"]].assign_coords(zone=d.zone % 23).groupby("zone").mean(),
}


@pytest.mark.parametrize("name", MANY_GROUPS)
def test_many_small_groups_are_reduced_together(shared_ctx, pool, monkeypatch, name):
    wanted = MANY_GROUPS[name](labelled(weather()))
    for kind in (xr.core.groupby.DataArrayGroupByBase, xr.core.groupby.DatasetGroupByBase):
        monkeypatch.setattr(kind, "_combine", lambda *_, **__: pytest.fail("it went group by group"))
    result, received, gathers = traffic(shared_ctx, pool, lambda d: MANY_GROUPS[name](labelled(d)))
    assert (received, gathers) == (0, 0)
    xr.testing.assert_allclose(found := result.as_numpy(), wanted, rtol=1e-9)
    xr.testing.assert_identical(xr.zeros_like(found), xr.zeros_like(wanted))
    assert [x.dtype for x in variables(found)] == [x.dtype for x in variables(wanted)]


@pytest.mark.parametrize(
    "analysis",
    [
        lambda d: d.t.groupby("step").mean(...),
        lambda d: d.t.groupby("step").mean("lon"),
        lambda d: d.t.assign_coords(dayofyear=1).groupby("time.dayofyear").mean(),
        lambda d: d.drop_vars(["t", "rain", "late"]).groupby("step").mean(),
        lambda d: d.t.groupby("step").reduce(lambda x, axis: np.nanmax(x - np.nanmean(x), axis)),
        lambda d: d.t.assign_coords(time=d.step.values).groupby("time").mean(),
    ],
)
def test_groups_that_cannot_be_stacked_go_one_by_one(pool, analysis):
    found, wanted = (analysis(labelled(d)) for d in (on(pool, weather()), weather()))
    xr.testing.assert_allclose(found.as_numpy(), wanted, rtol=1e-9)


def test_xarray_has_each_function_that_farhand_wraps():
    found = {key: getattr(pkgutil.resolve_name(key[0]), key[1]) for key in detours.DETOURS}
    assert [key for key, x in found.items() if not hasattr(getattr(x, "fget", x), "__wrapped__")] == []

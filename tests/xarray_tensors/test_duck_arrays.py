"""xarray's own tests of the arrays that it wraps, with farhand as the namespace and every tensor split."""

import pytest
import xarray as xr

import farhand as fh

with xr.set_options(warn_for_unclosed_files=False):  # The import sets this for the whole process.
    from xarray.tests import test_duck_array_wrapping as theirs

FARHAND = {"attrs": {"array": "Tensor", "constructor": "asarray"}, "xfails": {}}


@pytest.fixture(scope="module", autouse=True)
def _on_a_pool(shared_ctx):
    with pytest.MonkeyPatch.context() as patch, fh.device(shared_ctx.pool(split_bytes=0)):
        patch.setitem(theirs.NAMESPACE_ARRAYS, "farhand", FARHAND)
        yield


def for_farhand(suite):
    """Its members in a new class, since a subclass would inherit the mark that lists the other namespaces."""
    members = {name: value for name, value in vars(suite).items() if name != "pytestmark"}
    return pytest.mark.parametrize("namespace", ["farhand"])(type(suite.__name__, suite.__bases__, members))


TestTopLevelMethods = for_farhand(theirs.TestTopLevelMethods)


# xarray expects seven to fail for every library. These two pass here. Of the others, `rolling_exp` needs numbagg, and
# those of `ffill`, `bfill`, `interpolate_na` and `rank` name no dimension, which is an error on NumPy's arrays too.
class TestDataArrayMethods(for_farhand(theirs.TestDataArrayMethods)):
    def test_interp(self):
        super().test_interp()

    def test_polyfit(self):
        super().test_polyfit()

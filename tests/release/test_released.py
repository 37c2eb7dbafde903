"""Programs that were written against a release keep working, and what they stored still opens."""

import json
import pickle

import numpy as np
import pytest

import farhand as fh

import interface
from support import ROOT

RELEASES = sorted((ROOT / "tests/data/releases").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@each_release
def test_every_name_parameter_and_flag_is_still_there(release, shared_ctx):
    released = json.loads((release / "interface.json").read_text())
    assert len(released) > 500
    assert list(interface.breaks(released, interface.describe(shared_ctx))) == []


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda x, /, axis=0, *, keep=False, new=1: None, False),
        (lambda x, /, axis=0, keep=False: None, False),
        (lambda x, /, keep=False, axis=0: None, True),
        (lambda x, /, axis=0, keep=False, *, new: None, True),
        (lambda x, /, axis=0, *, keep=False, new: None, True),
        (lambda x, /, new=1, axis=0, *, keep=False: None, True),
        (lambda x, /, axis=1, *, keep=False: None, True),
        (lambda x, /, dim=0, *, keep=False: None, True),
        (lambda x, /, axis=0: None, True),
    ],
)
def test_only_a_new_optional_parameter_is_no_break(changed, is_break):
    released = {"f": interface.parameters(lambda x, /, axis=0, *, keep=False: None)}
    assert bool(list(interface.breaks(released, {"f": interface.parameters(changed)}))) is is_break
    assert list(interface.breaks(released, {})) == ["f is gone"]


@each_release
def test_its_pickles_load(release, shared_ctx):
    expected = interface.picklable(shared_ctx)
    paths = sorted((release / "pickles").iterdir())
    assert paths
    for path in paths:
        loaded, same = pickle.loads(path.read_bytes()), expected[path.stem]
        assert type(loaded) is type(same)
        if isinstance(same, Exception):
            assert (str(loaded), loaded.task) == (str(same), same.task)
        elif path.stem == "generator":
            assert loaded.random(3).tolist() == same.random(3).tolist()
        else:
            assert loaded == same


@each_release
def test_its_checkpoint_restores(release, shared_ctx):
    restored, expected = fh.checkpoint.restore(release / "checkpoint", interface.state(0)), interface.state(1)
    assert restored.pop("generator").random(3).tolist() == expected.pop("generator").random(3).tolist()
    np.testing.assert_equal(fh.fetch(restored), fh.fetch(expected))

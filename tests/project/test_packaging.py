"""The top-level folders install as one package."""

import shutil
import zipfile

import pytest

from support import ROOT, run_python

FOLDERS = {"api": "farhand", **{name: f"farhand/{name}" for name in ("client", "cluster", "ops", "protos", "worker")}}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Built from a copy: setuptools would pack whatever an earlier build had left in the checkout's build folder.
    source = tmp_path_factory.mktemp("source")
    for folder in (*FOLDERS, "deploy", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = run_python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=source)
    assert build.returncode == 0, build.stderr
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_no_other(wheel):
    sources = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.suffix in {".py", ".pyi", ".proto", ".typed", ".html", ".css", ".js"}
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_nothing_installs_under_a_bare_name(wheel):
    (top_level,) = (name for name in wheel.namelist() if name.endswith(".dist-info/top_level.txt"))
    assert wheel.read(top_level).split() == [b"farhand"]
    assert {name.split("/")[0] for name in wheel.namelist()} == {"farhand", top_level.split("/")[0]}

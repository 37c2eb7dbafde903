"""The benchmarks run, check their answers and do their sums right. No figure of theirs is looked at."""

import importlib
import json

import pytest

from support import ROOT, run_python


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_comparison_runs_every_program(tmp_path):
    out = tmp_path / "bench.json"
    done = run_python(ROOT / "benchmarks/compare.py", "--smoke", "--rounds=1", f"--out={out}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(out.read_text())
    counts = {name: len(system["rounds"][0]) for name, system in results["programs"].items()}
    assert counts == {"numpy": 9, "farhand": 9, "farhand-grpc": 9}
    assert "`transpose`" in done.stdout and "`chain_ops_s`" in done.stdout


@pytest.mark.parametrize("answer", [[1.0, 2.00001], [1.0, float("nan")], [1.0, 2.0, 3.0]], ids=str)
def test_a_wrong_answer_fails_its_run(load, answer):
    compare = load("compare")
    compare.check_answers("farhand", {"svd": [1.0, 2.0]}, {"svd": [1.0, 2.0]})
    with pytest.raises(compare.RunError, match="svd"):
        compare.check_answers("farhand", {"svd": answer}, {"svd": [1.0, 2.0]})


def test_a_lead_is_over_the_quickest_rival_that_ran_each_job(load):
    seconds = {"numpy": {"a": 8, "b": 1}, "dask": {"a": 4}, "heat": {"a": 6}, "farhand": {"a": 0.5, "b": 2}}
    results = {"programs": {name: {"rounds": [figures]} for name, figures in seconds.items()}}
    assert [lead.ratio for lead in load("report").program_leads(results)] == pytest.approx([2, 0.5, 8])

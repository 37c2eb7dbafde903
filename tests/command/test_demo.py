"""`farhand demo`, from the command line to its answer."""

import re

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from farhand._cli import main

from support import run_python


def demo(*args):
    run = run_python("-m", "farhand", "demo", *args)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout


def assert_matches_numpy(output, features, target):
    weights = [float(line.split()[-1]) for line in output.partition("Weights:\n")[2].splitlines() if line[:1] == " "]
    design = np.column_stack([np.ones(len(target)), features])
    expected = np.linalg.lstsq(design, target)[0]
    # Least squares is accurate relative to the largest weight. The predictions answer for the small ones.
    np.testing.assert_allclose(weights, expected, atol=1e-6 * np.abs(expected).max())
    np.testing.assert_allclose(design @ weights, design @ expected, atol=1e-6 * np.abs(target).max())
    assert float(output.split()[-1]) < 1e-6


def test_the_demo_outlives_a_worker_and_fits_the_diabetes_data():
    output = demo()
    first, second = output.split("Second run")
    assert re.search(r"diabetes.*undisturbed.*task:1 \(pid \d+\) holds 1\d\d rows.*step 10/10", first, re.DOTALL)
    story = r"step  5/10.*Killing \S+task:1.*step  6/10.*step 10/10.*Recoveries: 1\..*Workers left: 2\..*the same bits"
    assert re.search(story, second, re.DOTALL)
    errors = [float(error) for error in re.findall(r"RMS error on all rows (\S+)", output)]
    assert errors[:10] == errors[10:]
    assert errors[0] > errors[4] > errors[9] == pytest.approx(53.4761)
    assert_matches_numpy(output, *load_diabetes(return_X_y=True, scaled=False))


def test_one_changed_bit_fails_the_demo(monkeypatch, capsys):
    results = np.ones((10, 12))
    changed = results.copy()
    changed[6, 3] = np.nextafter(1, 2)
    monkeypatch.setattr("farhand._cli.demo._fit_twice", lambda rows: (results, changed))
    assert main(["demo"]) == 1
    output = capsys.readouterr()
    assert ("same bits" in output.out, "differs" in output.err) == (False, True)


def test_without_scikit_learn_the_data_is_labelled_as_generated():
    program = "import runpy, sys; sys.modules['sklearn'] = None; runpy.run_module('farhand', run_name='__main__')"
    run = run_python("-c", program, "demo")
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("Data: generated at random")
    assert float(run.stdout.split()[-1]) < 1e-12


def badly_scaled(rng):
    return rng.normal(size=(300, 3)) * [1e-4, 1, 1e5] + [0, 2000, 0]


def collinear(rng):
    x, one_hot = rng.normal(size=(300, 2)), np.eye(3)[np.arange(300) // 100]
    return np.column_stack([x, x @ [1000, 1], x[:, 0], one_hot])


def wider_than_tall(rng):
    return rng.normal(size=(3, 6))


def two_rows(rng):
    return rng.normal(size=(2, 2))


@pytest.mark.parametrize("make_features", [badly_scaled, collinear, wider_than_tall, two_rows])
def test_awkward_data_gets_numpys_answer(tmp_path, make_features):
    rng = np.random.default_rng(0)
    features = make_features(rng)
    target = features[:, 0] / features[:, 0].std() + rng.normal(size=len(features))
    np.save(tmp_path / "table.npy", np.column_stack([features, target]))
    output = demo(tmp_path / "table.npy")
    assert_matches_numpy(output, features, target)
    assert ("many weights fit" in output) == (make_features is not badly_scaled)


def test_a_spreadsheets_csv_is_fitted_by_its_column_names(tmp_path):
    file = tmp_path / "flats.csv"
    file.write_text("town;area;price\nBonn;1,500;4,000\nUlm;2,500;6,000\nKiel;4,000;9,000\n", encoding="utf-16")
    output = demo(file, "--decimal", "comma")
    assert "Left out, for holding no numbers: town\nTarget: price." in output
    assert re.search(r"intercept +1\n +area +2\n", output)


def test_a_bad_file_gets_one_line_and_no_cluster(tmp_path):
    file = tmp_path / "table.csv"
    file.write_text("x,y\n1,2\n3,n/a\n")
    run = run_python("-m", "farhand", "demo", file)
    assert (run.returncode != 0, run.stdout) == (True, "")
    (line,) = run.stderr.splitlines()
    assert f"{file}: line 3: y is 'n/a'" in line

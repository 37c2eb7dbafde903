"""Scikit-learn, unchanged, on tensors that live on a worker. There is no default device and no scope."""

import numpy as np
import pytest
import sklearn
from sklearn import metrics
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeClassifier, RidgeCV
from sklearn.metrics import pairwise
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, cross_val_predict, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    LabelBinarizer,
    LabelEncoder,
    MinMaxScaler,
    Normalizer,
    PolynomialFeatures,
    StandardScaler,
)

import farhand as fh

from support import ROOT, run_python

X, Y = make_classification(60, 5, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
_random = np.random.default_rng(0)
GUESS = np.where(_random.random(60) < 0.7, Y, _random.integers(0, 3, 60))
CHANCES = _random.dirichlet(np.ones(3), 60)
TRUTH, ESTIMATE, WEIGHTS = _random.uniform(1, 2, (3, 60))


def remote(device, *arrays):
    return [fh.asarray(array, device=device) for array in arrays]


def dispatching():
    return sklearn.config_context(array_api_dispatch=True)


def assert_same(device, result, expected):
    """Arrays must be on the device. Scikit-learn turns single numbers into Python's."""
    if isinstance(expected, tuple | list):
        for part, wanted in zip(result, expected, strict=True):
            assert_same(device, part, wanted)
        return
    if isinstance(expected, np.ndarray):
        assert (result.device, result.shape) == (device, expected.shape)
    np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-5, atol=1e-7)


def with_signs_of(result, expected, estimator, name):
    """A pool may negate a singular vector. Of these estimators, only LDA leaves that choice in what it gives."""
    is_lda = isinstance(estimator[-1] if isinstance(estimator, Pipeline) else estimator, LinearDiscriminantAnalysis)
    if is_lda and name in ("scalings_", "transform") and isinstance(result.device, fh.Pool):
        return expected * np.sign(result[0].numpy() * expected[0])
    return expected


@pytest.mark.parametrize(
    "estimator",
    [
        Binarizer(),
        CalibratedClassifierCV(LinearDiscriminantAnalysis(), method="temperature", cv=2),
        GaussianMixture(2, init_params="random", max_iter=20, tol=0.05, random_state=0),
        GaussianMixture(2, covariance_type="diag", init_params="random_from_data", tol=0.05, random_state=0),
        GaussianNB(),
        GridSearchCV(Ridge(solver="svd"), {"alpha": [0.1, 10]}, cv=2),
        LinearDiscriminantAnalysis(),
        LogisticRegression(),
        MinMaxScaler(clip=True),
        Normalizer(),
        Nystroem(n_components=8, random_state=0),
        PCA(3, svd_solver="full", whiten=True),
        PCA(3, svd_solver="covariance_eigh"),
        PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0),
        PoissonRegressor(),
        PolynomialFeatures(),
        Ridge(solver="svd"),
        RidgeClassifier(solver="svd"),
        RidgeCV(),
        StandardScaler(),
        make_pipeline(StandardScaler(), PCA(2, svd_solver="full"), LinearDiscriminantAnalysis()),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_an_estimator_learns_and_answers_as_with_numpy(device, estimator):
    x, y = remote(device, X, Y)
    expected = clone(estimator).fit(X, Y)
    with dispatching():
        fitted = clone(estimator).fit(x, y)
    for name, value in vars(expected).items():
        if isinstance(value, np.ndarray) and name.endswith("_") and name != "classes_":
            result = getattr(fitted, name)
            assert_same(device, result, with_signs_of(result, value, estimator, name))
    for name in ("predict", "predict_proba", "decision_function", "transform", "score_samples", "score"):
        if hasattr(expected, name):
            count = 2 if name == "score" else 1
            with dispatching():
                result = getattr(fitted, name)(*(x, y)[:count])
            wanted = getattr(expected, name)(*(X, Y)[:count])
            assert_same(device, result, with_signs_of(result, wanted, estimator, name))
    np.testing.assert_array_equal(x, X)


def calls(module, names, *arrays, **options):
    return [pytest.param(getattr(module, name), arrays, options, id=name) for name in names.split()]


@pytest.mark.parametrize(
    ("function", "arrays", "options"),
    [
        *calls(metrics, "accuracy_score balanced_accuracy_score cohen_kappa_score confusion_matrix", Y, GUESS),
        *calls(metrics, "hamming_loss multilabel_confusion_matrix zero_one_loss", Y, GUESS),
        *calls(metrics, "f1_score jaccard_score precision_recall_fscore_support", Y, GUESS, average=None),
        *calls(metrics, "brier_score_loss d2_brier_score d2_log_loss_score log_loss", Y, CHANCES),
        *calls(metrics, "average_precision_score det_curve precision_recall_curve roc_curve", Y % 2, CHANCES[:, 0]),
        *calls(metrics, "d2_absolute_error_score d2_tweedie_score explained_variance_score max_error", TRUTH, ESTIMATE),
        *calls(metrics, "mean_gamma_deviance mean_pinball_loss median_absolute_error", TRUTH, ESTIMATE),
        *calls(
            metrics, "mean_absolute_error r2_score root_mean_squared_log_error", TRUTH, ESTIMATE, sample_weight=WEIGHTS
        ),
        *calls(metrics, "mean_squared_error r2_score", X, X[::-1], multioutput="raw_values"),
        *calls(metrics, "calinski_harabasz_score", X, Y),
        *calls(pairwise, "cosine_similarity euclidean_distances laplacian_kernel manhattan_distances", X, X[:7] + 1),
        *calls(pairwise, "chi2_kernel polynomial_kernel rbf_kernel sigmoid_kernel", abs(X), abs(X[:7])),
        pytest.param(lambda y: LabelEncoder().fit_transform(y), (Y * 3,), {}, id="LabelEncoder"),
        pytest.param(lambda y: LabelBinarizer().fit_transform(y), (Y,), {}, id="LabelBinarizer"),
        pytest.param(train_test_split, (X, Y), {"random_state": 0}, id="train_test_split"),
        pytest.param(lambda x, y: cross_val_predict(GaussianNB(), x, y, cv=2), (X, Y), {}, id="cross_val_predict"),
    ],
)
def test_a_function_gives_numpys_answer(device, function, arrays, options):
    with dispatching():
        result = function(*remote(device, *arrays), **options)
    assert_same(device, result, function(*arrays, **options))


def test_labels_on_the_client_follow_the_data(device):
    [x] = remote(device, X)
    with dispatching():
        result = LogisticRegression().fit(x, Y).predict_proba(x)
    assert_same(device, result, LogisticRegression().fit(X, Y).predict_proba(X))


def test_without_dispatch_scikit_learn_fetches_and_uses_numpy(device):
    result = Ridge().fit(*remote(device, X, Y)).predict(*remote(device, X))
    np.testing.assert_allclose(result, Ridge().fit(X, Y).predict(X), strict=True)


def test_the_example_runs():
    result = run_python(ROOT / "examples" / "scikit_learn.py")
    assert result.returncode == 0, result.stderr
    assert "predictions are on /device:POOL:0" in result.stdout
    assert "Ops that gathered their inputs: none" in result.stdout

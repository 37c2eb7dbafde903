"""Clusters of real worker processes, and the check that nothing outlives its test.

A worker costs about half a second to start, so take the cheapest fixture that will do:

- `shared_ctx`: one context for the whole module, for many small cases.
- `ctx`: a fresh context on the module's cluster, for a test that leaves the cluster as it is.
- `cluster` and `cluster_ctx`: the test's own workers, to add, remove, kill or restart.
- `workers`: two for the whole module that know the ops of a `gate`, with no context.
"""

import collections
import os
import signal

import pytest

import farhand as fh

from faults import Gate, gated_cluster
from support import TASK_0, LeakCheck, cpu

# SciPy reads this once, when it is first imported, which any test module may do.
os.environ["SCIPY_ARRAY_API"] = "1"


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case, and what scales at four times its size")


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled(n): without --thorough, run only every nth case of a test")
    for name in ("flaky", "network"):
        config.addinivalue_line("markers", f"{name}: named by xarray's tests as they are imported, and used by none")


def pytest_collection_modifyitems(config, items):
    counts, left_out = collections.Counter(), set()
    for item in () if config.getoption("--thorough") else items:
        if marker := item.get_closest_marker("sampled"):
            if counts[item.function] % marker.args[0]:
                left_out.add(item)
            counts[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def effort(request):
    """What a test that samples or repeats multiplies its count by."""
    return 4 if request.config.getoption("--thorough") else 1


@pytest.fixture(scope="module", autouse=True)
def _module_leaks_nothing():
    check = LeakCheck()
    yield
    check.verify()


@pytest.fixture(autouse=True)
def _test_leaks_nothing(request):
    # Module fixtures are set up before this one, so their processes and threads are not counted against the test.
    check = LeakCheck()
    yield
    # A context that outlives the test may start a thread on first use. The module's check answers for those.
    check.verify(threads="shared_ctx" not in request.fixturenames)


@pytest.fixture(scope="module")
def shared_cluster():
    """One ps task and three workers, for the whole module."""
    with fh.LocalCluster({"ps": 1, "worker": 3}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_ctx(shared_cluster):
    with fh.connect(shared_cluster) as context:
        yield context


@pytest.fixture(scope="module")
def device(shared_ctx):
    """Where a test puts its tensors if any device will do. The modules of `pools/` run such tests again on a pool."""
    return fh.Device(cpu(TASK_0))


@pytest.fixture
def ctx(shared_cluster):
    with fh.connect(shared_cluster) as context:
        yield context


@pytest.fixture(scope="module")
def workers():
    with gated_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def usual_signals():
    """A shell starts a background job with SIGINT ignored, and nohup with SIGHUP. Child processes inherit that."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def gate(tmp_path):
    with Gate(tmp_path) as gate:
        yield gate


@pytest.fixture
def _own_cluster():
    with fh.LocalCluster({"worker": 3}) as cluster, fh.connect(cluster) as context:
        yield cluster, context


@pytest.fixture
def cluster(_own_cluster):
    """Three workers of the test's own, with a current context that follows their changes."""
    return _own_cluster[0]


@pytest.fixture
def cluster_ctx(_own_cluster):
    """The context on `cluster`."""
    return _own_cluster[1]


@pytest.fixture(params=["task", "pool"])
def place(request, ctx):
    """A named task, and then a pool, of the module's cluster."""
    return TASK_0 if request.param == "task" else ctx.pool()

import pytest

import farhand as fh

from support import CLIENT, TASK_1


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def shared_cluster(root):
    with fh.LocalCluster({"worker": 3}, data_dirs=[root], threads=2) as cluster:
        yield cluster


@pytest.fixture
def data(root, tmp_path):
    """An empty folder inside the data folder. `tmp_path` lies outside."""
    (folder := root / tmp_path.name).mkdir()
    return folder


@pytest.fixture(scope="module")
def pool(shared_ctx):
    return shared_ctx.pool(split_bytes=0, gather_bytes=0)


@pytest.fixture(scope="module")
def places(pool):
    return [CLIENT, TASK_1, pool]

"""Fixtures for pytest, which finds this module through the `pytest11` entry point.

Every pytest run in an environment with farhand imports it, so it loads neither NumPy nor gRPC and has no fixture that
runs unasked.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import pytest

import farhand as fh
from farhand.cluster.transport.fault_proxy import FaultProxy, detour

_CONTEXT_OPTIONS = frozenset({"default_device", "failure_timeout", "lease", "placement", "timeout"})


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "farhand(jobs={'worker': 2}, **options): the jobs of farhand_cluster, and options for its workers and for "
        "farhand_context",
    )


@pytest.fixture
def farhand_cluster(request: pytest.FixtureRequest) -> Iterator[fh.LocalCluster]:
    """Worker processes of the test's own: two, unless the `farhand` marker gives other jobs."""
    options = {name: value for name, value in _options(request).items() if name not in _CONTEXT_OPTIONS}
    with fh.LocalCluster(options.pop("jobs", {"worker": 2}), **options) as cluster:
        yield cluster


@pytest.fixture
def farhand_context(_farhand_routes: _Routes) -> fh.Context:
    """The current context, on `farhand_cluster`, whose changes it follows."""
    return _farhand_routes.context


@pytest.fixture
def fault_proxy(request: pytest.FixtureRequest) -> Iterator[Callable[[str | fh.Device], FaultProxy]]:
    """Makes a FaultProxy that is closed after the test, for a task of `farhand_context` or for a host:port.

    The context and its other tasks then reach that task through the proxy, as it does them. To them it is a new task,
    so ask for the proxy before you put anything there.
    """
    with contextlib.ExitStack() as stack:

        def make(target: str | fh.Device) -> FaultProxy:
            if isinstance(target, str) and not target.startswith("/"):
                return stack.enter_context(FaultProxy(target))
            routes: _Routes = request.getfixturevalue("_farhand_routes")
            return routes.proxy_for(target)

        yield make


@pytest.fixture
def _farhand_routes(request: pytest.FixtureRequest, farhand_cluster: fh.LocalCluster) -> Iterator[_Routes]:
    options = {name: value for name, value in _options(request).items() if name in _CONTEXT_OPTIONS}
    # The proxies outlast the context, which says its farewells through them.
    with (
        contextlib.ExitStack() as proxies,
        fh.connect(farhand_cluster.spec, token=farhand_cluster.token, **options) as context,
    ):
        yield _Routes(farhand_cluster, context, proxies)


def _options(request: pytest.FixtureRequest) -> dict[str, Any]:
    """The markers' arguments. A function's win over its class's, and those over its module's."""
    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("farhand"):
        if len(marker.args) + ("jobs" in marker.kwargs) > 1:
            raise fh.errors.InvalidArgumentError(
                'the farhand marker takes the jobs once and options by name, as in farhand({"worker": 2}, lease=5)'
            )
        options = {**dict(zip(["jobs"], marker.args, strict=False)), **marker.kwargs, **options}
    return options


class _Routes:
    """Keeps a context in step with a cluster. One that followed by itself would drop the proxies at each change."""

    def __init__(self, cluster: fh.LocalCluster, context: fh.Context, stack: contextlib.ExitStack) -> None:
        from farhand.cluster.launch import local  # pytest imports this module at every start.

        self.context = context
        self._cluster, self._stack = cluster, stack
        self._proxies: dict[str, FaultProxy] = {}  # By the address that each stands in for.
        local.follow(cluster, self._on_change)
        stack.callback(local.unfollow, cluster, self._on_change)

    def proxy_for(self, task: str | fh.Device) -> FaultProxy:
        from farhand.client.context import state_of

        address = self._cluster.address(task)
        if address not in self._proxies:
            proxy = self._stack.enter_context(FaultProxy(address))
            state_of(self.context).detours[proxy.address] = functools.partial(detour, proxy)
            self._update({**self._proxies, address: proxy})
        return self._proxies[address]

    def _update(self, proxies: dict[str, FaultProxy]) -> None:
        jobs = self._cluster.spec.to_dict()
        for tasks in jobs.values():
            tasks.update({index: proxies[address].address for index, address in tasks.items() if address in proxies})
        self.context.update_cluster(jobs, timeout=60)
        self._proxies = proxies

    def _on_change(self, event: str, task: str) -> None:
        from farhand.client.context import state_of

        with contextlib.suppress(fh.errors.FailedPreconditionError):  # The test may have closed the context.
            if event in ("add", "remove", "replace"):
                self._update(self._proxies)
            elif event in ("restart", "resume", "heal"):
                self.context.is_alive(task)
            elif event == "inject":
                state_of(self.context).catch_up(task)

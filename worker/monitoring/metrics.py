"""A task's figures as Prometheus metrics. Only a worker that is asked for one imports this module."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import REGISTRY, CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector, RestrictedRegistry

from farhand.cluster.transport.interface import GRPC, NAMES
from farhand.protos import errors
from farhand.protos.worker_pb2 import Identity
from farhand.worker.monitoring.counters import BATCH_SECONDS, Figures

# What each kind of family adds to its name, to name its samples.
_ENDINGS = {
    "counter": ("_total",),
    "histogram": ("_count", "_sum", "_bucket"),
    "summary": ("_count", "_sum"),
    "info": ("_info",),
}


class Metrics(Collector):
    """One task's metrics, and those of the process's default registry, where plugins put theirs."""

    def __init__(self, identity: Identity, figures: Callable[[], Figures]) -> None:
        self._identity, self._figures = identity, figures

    def collect(self) -> Iterator[Metric]:
        yield from self._own()
        yield from REGISTRY.collect()

    def read(self, name: str, labels: Mapping[str, str]) -> float:
        """The sum of the samples of that name that have these labels."""
        known: list[str] = []
        for family in self.collect():
            endings = _ENDINGS.get(family.type, ("",))
            names = [family.name + ending for ending in endings]
            if name in names or any(sample.name == name for sample in family.samples):
                return _total(family, name, labels)
            if name == family.name and len(names) == 1:
                return _total(family, names[0], labels)
            known += names
        raise errors.NotFoundError(
            f"{self._identity.task} has no metric named {name!r}. Its metrics are: {', '.join(sorted(known))}"
        )

    def _own(self) -> Iterator[Metric]:
        figures = self._figures()
        counters = figures.counters
        about = {"task": self._identity.task, "version": self._identity.version}
        yield InfoMetricFamily("farhand_worker", "Which task this is.", about)

        ran = CounterMetricFamily("farhand_ops", "Ops that have run.", labels=["op"])
        failed = CounterMetricFamily("farhand_op_errors", "Ops that have failed, without dependents.", labels=["op"])
        for op, tally in sorted(counters.ops.items()):
            ran.add_metric([op], tally.ran)
            failed.add_metric([op], tally.failed)
        yield from (ran, failed)

        for way, total, parts in (
            ("sent", counters.bytes_sent, counters.sent_by),
            ("received", counters.bytes_received, counters.received_by),
        ):
            moved = CounterMetricFamily(f"farhand_{way}_bytes", f"Bytes of arrays {way}.", labels=["transport"])
            others = {name: parts[name] for name in NAMES if name != GRPC}
            for name, nbytes in {GRPC: total - sum(others.values()), **others}.items():
                moved.add_metric([name], nbytes)
            yield moved

        yield GaugeMetricFamily("farhand_live_tensors", "Arrays held.", figures.live_tensors)
        yield GaugeMetricFamily("farhand_live_bytes", "Bytes of the arrays held.", figures.live_bytes)
        yield GaugeMetricFamily("farhand_contexts", "Contexts that hold a lease.", figures.contexts)
        yield GaugeMetricFamily("farhand_queued_batches", "Batches received and not finished.", figures.queued_batches)
        yield CounterMetricFamily("farhand_reconnects", "Streams resumed after a break.", figures.reconnects)
        yield GaugeMetricFamily("farhand_pool_second_copy_bytes", "Held for other tasks.", figures.second_copy_bytes)
        yield GaugeMetricFamily("farhand_spilled_bytes", "Bytes of arrays on disk.", figures.spilled_bytes)
        yield CounterMetricFamily("farhand_fused_ops", "Ops whose results were not stored.", counters.fused_ops)
        yield CounterMetricFamily("farhand_pool_copied_bytes", "Received for recovery.", counters.pool_copied_bytes)
        yield CounterMetricFamily("farhand_pool_recoveries", "Recoveries taken part in.", counters.pool_recoveries)
        yield CounterMetricFamily("farhand_pool_replayed_ops", "Ops run in replays.", counters.pool_replayed_ops)
        bounds = [*map(str, BATCH_SECONDS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(counters.batches), strict=True))
        yield HistogramMetricFamily("farhand_batch_seconds", "Time to run a batch.", buckets, counters.batch_seconds)


def _total(family: Metric, name: str, labels: Mapping[str, str]) -> float:
    samples = [sample for sample in family.samples if sample.name == name]
    known = sorted({label for sample in samples for label in sample.labels})
    if samples and (unknown := sorted(labels.keys() - known)):
        raise errors.InvalidArgumentError(
            f"the metric {name} has no label {unknown[0]!r}. Its labels are: {', '.join(known) or 'none'}"
        )
    if "le" in known and "le" not in labels:
        raise errors.InvalidArgumentError(f'the buckets of {name} overlap, so choose one, as in le="+Inf"')
    return float(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))


class _Registry(CollectorRegistry):
    """A registry filters by the names that it saw at registration, and a plugin may add a metric at any time."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__()
        self.register(metrics)
        self._metrics = metrics

    def restricted_registry(self, names: Iterable[str]) -> RestrictedRegistry:
        current = CollectorRegistry(auto_describe=True)
        current.register(self._metrics)
        return current.restricted_registry(names)


class Exporter:
    """Serves metrics over HTTP, from threads of its own."""

    def __init__(self, metrics: Metrics, host: str, port: int) -> None:
        shown = f"[{host}]" if ":" in host else host
        try:
            self._server, self._thread = start_http_server(port, host, _Registry(metrics))
        except OSError as error:
            kind = errors.AlreadyExistsError if error.errno == errno.EADDRINUSE else errors.InvalidArgumentError
            problem = f"cannot serve metrics on {shown}:{port}: {error.strerror}"
            raise kind(f"{problem}. Choose another --metrics-port") from None
        self.address = f"{shown}:{self._server.server_port}"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

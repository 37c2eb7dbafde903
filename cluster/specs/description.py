"""One form for everything that can describe a cluster."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from farhand.cluster.specs.device import Device, parse_task, task_name
from farhand.cluster.specs.files import parse_cluster_file, parse_json, read_bytes, read_token
from farhand.cluster.specs.slurm import in_allocation, read_allocation
from farhand.cluster.specs.spec import CLIENT_JOB, ClusterSpec, located, parse_index
from farhand.protos import ClusterDef, ServerDef
from farhand.protos.errors import InvalidArgumentError

__all__ = ["Description", "Source", "describe", "environment_source", "find_task", "read_token"]

# Programs that TF_CONFIG may start although they serve nothing and so have no address.
_OUTSIDERS = (CLIENT_JOB, "evaluator")
# Jobs in which TF_CONFIG starts a program that drives the others, although it lists an address for it.
_PROGRAMS = ("chief", "master", "evaluator")
_PATH_KEYS = ("token_file", "credentials_file")


@dataclasses.dataclass(frozen=True)
class Description:
    """A cluster, with whatever else its source said. Task names are full ones."""

    spec: ClusterSpec
    tasks: dict[str, str]  # Task to address, sorted by job and then index.
    filters: dict[str, tuple[Device, ...]] = dataclasses.field(default_factory=dict)  # Only tasks that have some.
    own_task: str | None = None  # The task that a ServerDef, TF_CONFIG or Slurm names.
    port: int = 0  # The port for that task to bind, if not the one in its address.
    token: str | None = dataclasses.field(default=None, repr=False)
    names_program: bool = False  # Whether `own_task` is a program's place, where no worker need listen.
    credentials: str | None = None  # The path of the cluster's TLS credentials.


Source: TypeAlias = (
    Description | ClusterSpec | Mapping[str, Any] | str | os.PathLike[str] | ClusterDef | ServerDef | None
)


def describe(source: Source, *, with_token: bool = True) -> Description:
    """Reads and validates `source`; None means the environment.

    A caller that has a token already passes `with_token=False`, so that the token file need not be on this machine.
    """
    if isinstance(source, Description):
        return source
    if isinstance(source, ClusterSpec):
        return _from_spec(source)
    if isinstance(source, ClusterDef):
        return _from_spec(ClusterSpec.from_proto(source))
    if isinstance(source, ServerDef):
        return _from_server_def(source)
    if isinstance(source, Mapping):
        return _from_mapping(source, None, with_token)
    if isinstance(source, str | os.PathLike):
        return _from_file(os.fspath(source), with_token)
    if source is None:
        return _from_environment(with_token)
    raise InvalidArgumentError(
        f"an object of type {type(source).__name__} does not describe a cluster. "
        "Give a ClusterSpec, a dict, a file's path, or a ClusterDef or ServerDef from farhand.protos."
    )


def environment_source() -> str | None:
    """What describes a cluster in this process's environment: "TF_CONFIG", or else "Slurm", or else nothing."""
    if os.environ.get("TF_CONFIG", "").strip():
        return "TF_CONFIG"
    return "Slurm" if in_allocation(os.environ) else None


def find_task(spec: ClusterSpec, job: str, index: int) -> str:
    """The full name of a task, which must be in `spec`."""
    jobs = spec.to_dict()
    if job not in jobs:
        raise InvalidArgumentError(f"the cluster has no job {job!r}. Its jobs are: {', '.join(jobs) or 'none'}.")
    if index not in jobs[job]:
        indices = ", ".join(map(str, jobs[job])) or "none"
        raise InvalidArgumentError(f"task {index} is out of range for job {job!r}. Its tasks are: {indices}.")
    return task_name(job, index)


def _from_spec(spec: ClusterSpec) -> Description:
    jobs = spec.to_dict()
    return Description(spec, {task_name(job, index): address for job in jobs for index, address in jobs[job].items()})


def _from_environment(with_token: bool) -> Description:
    source = environment_source()
    if source is None:
        raise InvalidArgumentError(
            "no cluster was given, TF_CONFIG is not set, and this is not a Slurm job. Give a cluster file, or set it."
        )
    with located(source):
        if source == "Slurm":
            spec, own_task = read_allocation(os.environ)
            return dataclasses.replace(_from_spec(spec), own_task=own_task)
        return _require_tasks(_from_mapping(parse_json(os.environ["TF_CONFIG"].strip()), None, with_token))


def _from_file(path: str, with_token: bool) -> Description:
    data = read_bytes(path, "cluster file")
    with located(path):
        content = parse_cluster_file(data, path)
        if isinstance(content, dict):
            description = _from_mapping(content, os.path.expanduser(path), with_token)
        else:
            description = describe(content)
        for task, address in description.tasks.items():
            if address.endswith(":0"):
                raise InvalidArgumentError(f"{task} has port 0, where nobody could find it. Choose a fixed port.")
        return _require_tasks(description)


def _require_tasks(description: Description) -> Description:
    if not description.tasks:
        raise InvalidArgumentError('the cluster has no tasks. List some, as in {"worker": ["localhost:7000"]}.')
    return description


def _from_mapping(content: Mapping[str, Any], file: str | None, with_token: bool) -> Description:
    """Reads bare jobs, or TF_CONFIG's form, whose other keys belong to whoever launched the program."""
    content = _trimmed(content)
    cluster = content.get("cluster")
    # A job may itself be called "cluster"; its keys are then indices.
    wrapped = isinstance(cluster, Mapping) and not (cluster and all(str(key).strip().isdigit() for key in cluster))
    jobs = _trimmed(content["cluster"]) if wrapped else content
    # In TOML, a key written below the [cluster] header lands among the jobs.
    token_file, credentials = (_path(key, jobs.pop(key, content.get(key)), file) for key in _PATH_KEYS)
    description = _from_spec(ClusterSpec(jobs))
    if wrapped and content.get("task"):
        own_task = _own_task(description.spec, content["task"])
        # Any number of processes may read one file, so it does not say who its reader is.
        names_program = file is None and own_task is not None and parse_task(own_task)[0] in _PROGRAMS
        description = dataclasses.replace(description, own_task=own_task, names_program=names_program)
    token = read_token(token_file) if with_token and token_file is not None else None
    return dataclasses.replace(description, token=token, credentials=credentials)


def _path(key: str, given: object, file: str | None) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise InvalidArgumentError(f"{key} must be the path of a file, but is {given!r}.")
    return _beside(file, os.path.expanduser(os.fspath(given).strip()))


def _beside(file: str | None, path: str) -> str:
    """Where a path that `file` gives leads: from a link's target if something is there, and else from the link.

    Kubernetes mounts each file as a link into a hidden folder, from which `..` does not lead to the next volume.
    """
    if file is None:
        return path
    from_target = os.path.join(os.path.dirname(os.path.realpath(file)), path)
    return from_target if os.path.exists(from_target) else os.path.join(os.path.realpath(os.path.dirname(file)), path)


def _trimmed(content: Mapping[Any, Any]) -> dict[Any, Any]:
    result = {}
    for key, value in content.items():
        name = key.strip() if isinstance(key, str) else key
        if name in result:
            raise InvalidArgumentError(f"the key {name!r} appears twice. Keep one.")
        result[name] = value
    return result


def _own_task(spec: ClusterSpec, task: object) -> str | None:
    fields = _trimmed(task) if isinstance(task, Mapping) else {}
    if not isinstance(fields.get("type"), str):
        raise InvalidArgumentError(f'task must be like {{"type": "worker", "index": 0}}, but is {task!r:.80}.')
    job = fields["type"].strip()
    jobs = spec.to_dict()
    if job in _OUTSIDERS and job not in jobs:
        return None
    with located("task.index" if job in jobs else "task.type"):
        if "index" not in fields and len(jobs.get(job, ())) > 1:
            raise InvalidArgumentError(f"it is missing, and job {job!r} has several tasks. Say which this is.")
        return find_task(spec, job, parse_index(fields.get("index", 0)))


def _from_server_def(server: ServerDef) -> Description:
    spec = ClusterSpec.from_proto(server)
    if server.protocol.strip().partition("+")[0].lower() not in ("", "grpc"):
        raise InvalidArgumentError(f"protocol: {server.protocol!r} is not supported. Use 'grpc'.")
    if not 0 <= server.port <= 65535:
        raise InvalidArgumentError(f"port: {server.port} is not a number from 0 to 65535.")
    if server.replica:
        raise InvalidArgumentError(f"replica: it is {server.replica}, but every task is in replica 0. Leave it out.")
    own_task = None
    if (job := server.job_name.strip()) not in ("", CLIENT_JOB):
        with located("task_index" if job in spec.to_dict() else "job_name"):
            own_task = find_task(spec, job, server.task_index)
    filters: dict[str, tuple[Device, ...]] = {}
    with located("cluster_device_filters"):
        for entry in server.cluster_device_filters.jobs:
            for index, task in sorted(entry.tasks.items()):
                name = find_task(spec, entry.name.strip(), index)
                if task.device_filters:
                    filters[name] = (*filters.get(name, ()), *map(Device, task.device_filters))
    return dataclasses.replace(_from_spec(spec), filters=filters, own_task=own_task, port=server.port)

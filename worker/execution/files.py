"""The ops behind `fh.load`, `fh.save`, `fh.glob` and `fh.open_dataset`.

Paths travel as bytes, since a name need not be valid text.
"""

from __future__ import annotations

import os
import stat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import Op, Result, define
from farhand.protos import encoding
from farhand.worker.formats import datasets, loading, opening, plain, saving
from farhand.worker.formats.loading import Request, Survey
from farhand.worker.formats.source import attempt
from farhand.worker.storage import npy
from farhand.worker.storage.task import Task
from farhand.worker.storage.variables import TaskContext


def _load(owner: TaskContext, *, request: bytes, mmap: bool) -> NDArray[Any]:
    task, asked = owner.task, Request.unpacked(request)
    volume = task.folders.holding(path := os.fsdecode(asked.paths[0]))
    with attempt("load", path):
        if asked == Request(asked.paths) and volume.is_disk and volume.kind(path) == stat.S_IFREG:
            with volume.open(path) as file:  # From one descriptor, so that a save meanwhile does no harm.
                if opening.format_in(file, path) == opening.NPY:
                    file.seek(0)
                    return npy.read(file, path, task.memory, mapped=mmap)
    return _read(task, asked, loading.survey(task.folders, asked))


def _read(task: Task, request: Request, found: Survey) -> NDArray[Any]:
    with attempt("load", os.fsdecode(request.paths[0])):
        array = task.memory.allocate(found.shape, found.dtype, lasts=True)
    loading.read_all(task, request, found, array)
    return array


def _survey(owner: TaskContext, *, request: bytes) -> NDArray[Any]:
    return reply(loading.survey(owner.task.folders, Request.unpacked(request)).packed())


def _surveyed(*, request: bytes, survey: bytes) -> Result:
    return Survey.unpacked(survey)[:2]


def _load_surveyed(owner: TaskContext, *, request: bytes, survey: bytes) -> NDArray[Any]:
    return _read(owner.task, Request.unpacked(request), Survey.unpacked(survey))


def _save(owner: TaskContext, x: Any, *, path: bytes, ticket: str) -> NDArray[Any]:
    folders, name, array = owner.task.folders, os.fsdecode(path), np.asarray(x)
    with attempt("save", name):
        if saving.is_zarr(name):
            with (
                saving.drafting(folders, name, ticket) as token,
                saving.draft(folders, name, token, array.shape, array.dtype) as draft,
            ):
                draft.begin()
                saving.write_all(draft, owner.task, array)
        else:
            with folders.holding(name).replacing(name) as file:
                npy.write(saving.Paced(file, owner.task), array)
    return reply(b"")


def _locate(owner: TaskContext, *, path: bytes) -> NDArray[Any]:
    name = os.fsdecode(path)
    return reply(os.fsencode(owner.task.folders.holding(name).resolve(name)))


def _glob(owner: TaskContext, *, pattern: bytes) -> NDArray[Any]:
    with attempt("search", text := os.fsdecode(pattern)):
        return reply(b"\0".join(map(os.fsencode, owner.task.folders.holding(text).glob(text))))


def _look_into(owner: TaskContext, *, path: bytes, name: str | None) -> NDArray[Any]:
    """A dataset's description, or the values of one of its variables."""
    task, text = owner.task, os.fsdecode(path)
    found = datasets.describe(task.folders, text) if name is None else datasets.values(task, text, name)
    return reply(encoding.pack(plain.dump(found)))


def reply(data: bytes) -> NDArray[Any]:
    """It owns no buffer, so the memory limit passes over it, and a task that is full can still save."""
    return np.frombuffer(data, np.uint8)


def _define(name: str, kernel: Any, pattern: str, infer: Any = None, **traits: Any) -> Op:
    return define(name, kernel, infer, stateful=True, bounded=False, gives_scalars=False, pattern=pattern, **traits)


load = _define("load", _load, "once")  # A pool takes the next two instead.
survey = _define("survey_files", _survey, "once", label="load")
load_surveyed = _define("load_surveyed", _load_surveyed, "load", _surveyed, label="load")
save = _define("save", _save, "save", at_home=True)
locate = _define("locate_file", _locate, "once", label="locate")
glob = _define("glob", _glob, "once")
look_into = _define("look_into_dataset", _look_into, "once", label="open_dataset")

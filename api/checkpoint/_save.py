"""Takes a consistent cut of a state, and streams it into a checkpoint."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from farhand.checkpoint import _format, _leaves, _nesting
from farhand.checkpoint._draft import drafting
from farhand.checkpoint._folders import Bytes, PathLike, folder_at
from farhand.checkpoint._format import MANIFEST, Entry, Key
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import value_of
from farhand.client.arrays.tensor import wrap
from farhand.client.arrays.variable import Variable, replicas_of
from farhand.client.dispatch import scope
from farhand.client.dispatch.transaction import BETWEEN_COMMITS
from farhand.protos import encoding


def save(path: PathLike, state: Any) -> None:
    """Writes `state` to the folder `path`, which is the client's or an fsspec URL, and waits until it is durable.

    `state` nests variables, tensors, arrays, numbers, strings, optimisers and random generators. What is saved is their
    values at this point of the program, with each of a coordinator's steps wholly in or out. A checkpoint that is
    already there is replaced atomically.
    """
    folder, token = folder_at(path), secrets.token_hex(8)
    with scope.overriding(device=None, records=()):
        leaves, nodes = _nesting.flattened(state, saving=True)
        entries, arrays = _cut(leaves)
        with drafting(folder) as draft:
            mode = folder.mode(MANIFEST)  # A checkpoint that was made private stays so.
            for index in list(arrays):
                entry = entries[index]
                entry["file"] = _format.data_file(index, token)
                # Let go once written, since a variable that has changed meanwhile costs its task a second buffer.
                draft.write(entry["file"], _format.measured(_content(arrays.pop(index), entry), entry), mode)
            draft.publish(_format.encode_manifest(entries, nodes), mode)


def _cut(leaves: dict[Key, Any]) -> tuple[list[Entry], dict[int, Any]]:
    """An entry for each leaf, and by entry the arrays, as tensors that no later write reaches. It fetches nothing."""
    entries: list[Entry] = [{"key": key, "kind": _leaves.kind_of(key, leaf)} for key, leaf in leaves.items()]
    arrays: dict[int, Any] = {}
    with BETWEEN_COMMITS:
        for index, leaf in enumerate(leaves.values()):
            if isinstance(leaf, Array):
                arrays[index] = wrap(value_of(replicas_of(leaf)[0] if isinstance(leaf, Variable) else leaf))
            elif isinstance(leaf, np.ndarray):
                arrays[index] = np.asarray(leaf)
            else:
                entries[index] |= _leaves.describe(leaf)
    return entries, arrays


def _content(array: Any, entry: Entry) -> Iterator[Bytes]:
    shape, dtype = array.shape, encoding.supported(array.dtype)
    entry.update(dtype=encoding.dtype_name(dtype), shape=shape)
    yield _format.npy_header(shape, dtype)
    for index, _ in _format.slices(shape, dtype):
        piece = array if index is ... else array[index]
        piece = piece.numpy() if isinstance(piece, Array) else piece
        yield np.ascontiguousarray(piece, dtype).reshape(-1).view(np.uint8).data

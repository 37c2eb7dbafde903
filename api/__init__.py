"""Compute on NumPy arrays that live in other processes and machines.

Names load on first use, so that a worker never imports the client and the command line can set up BLAS before NumPy.
"""

from __future__ import annotations

import builtins as _builtins
import importlib as _importlib
import os as _os
import typing as _typing

from farhand import _moved as _moved

# gRPC's core writes a line to stderr whenever a peer stops, which here is routine. It may read this as it is imported.
_os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

if _typing.TYPE_CHECKING:
    from farhand import checkpoint as checkpoint
    from farhand import distribute as distribute
    from farhand import emath as emath
    from farhand import errors as errors
    from farhand import fft as fft
    from farhand import lib as lib
    from farhand import linalg as linalg
    from farhand import nn as nn
    from farhand import optim as optim
    from farhand import protos as protos
    from farhand import random as random
    from farhand import special as special
    from farhand import testing as testing
    from farhand._custom_ops import register_op as register_op
    from farhand._datasets import open_dataset as open_dataset
    from farhand._namespace import *  # noqa: F403
    from farhand._numpy.arranging import *  # noqa: F403
    from farhand._numpy.missing import *  # noqa: F403
    from farhand._numpy.pointwise import *  # noqa: F403
    from farhand._numpy.statistics import *  # noqa: F403
    from farhand.client.arrays.array import DebugInfo as DebugInfo
    from farhand.client.arrays.fetch import fetch as fetch
    from farhand.client.arrays.files import glob as glob
    from farhand.client.arrays.files import load as load
    from farhand.client.arrays.files import save as save
    from farhand.client.arrays.resplit import resplit as resplit
    from farhand.client.arrays.tensor import Tensor as Tensor
    from farhand.client.arrays.user_code import RemoteObject as RemoteObject
    from farhand.client.arrays.user_code import call as call
    from farhand.client.arrays.user_code import map_blocks as map_blocks
    from farhand.client.arrays.variable import Variable as Variable
    from farhand.client.autodiff.custom import custom_gradient as custom_gradient
    from farhand.client.autodiff.custom import not_differentiable as not_differentiable
    from farhand.client.autodiff.custom import register_gradient as register_gradient
    from farhand.client.autodiff.custom import stop_gradient as stop_gradient
    from farhand.client.autodiff.functional import grad as grad
    from farhand.client.autodiff.functional import value_and_grad as value_and_grad
    from farhand.client.autodiff.tape import GradientTape as GradientTape
    from farhand.client.context import Context as Context
    from farhand.client.context import Stats as Stats
    from farhand.client.context import connect as connect
    from farhand.client.dispatch.scope import device as device
    from farhand.client.pool.pool import Pool as Pool
    from farhand.client.pool.pool import PoolStats as PoolStats
    from farhand.client.tracing.engines import register_engine as register_engine
    from farhand.client.tracing.function import Function as Function
    from farhand.client.tracing.function import function as function
    from farhand.client.tracing.graph import Graph as Graph
    from farhand.client.tracing.graph import Node as Node
    from farhand.client.tracing.graph import Slot as Slot
    from farhand.cluster.launch.local import LocalCluster as LocalCluster
    from farhand.cluster.specs.device import Device as Device
    from farhand.cluster.specs.spec import ClusterSpec as ClusterSpec
    from farhand.ops.plugins import load_plugin as load_plugin
    from farhand.ops.plugins import register_device as register_device
    from farhand.worker.serving.server import Server as Server

_MODULES = (
    "checkpoint",
    "distribute",
    "emath",
    "errors",
    "fft",
    "lib",
    "linalg",
    "nn",
    "optim",
    "protos",
    "random",
    "special",
    "testing",
)
_HOMES = {
    "ClusterSpec": "cluster.specs.spec",
    "Context": "client.context",
    "Device": "cluster.specs.device",
    "LocalCluster": "cluster.launch.local",
    "Server": "worker.serving.server",
    "DebugInfo": "client.arrays.array",
    "Function": "client.tracing.function",
    "Graph": "client.tracing.graph",
    "Node": "client.tracing.graph",
    "Pool": "client.pool.pool",
    "PoolStats": "client.pool.pool",
    "RemoteObject": "client.arrays.user_code",
    "Slot": "client.tracing.graph",
    "Stats": "client.context",
    "Tensor": "client.arrays.tensor",
    "Variable": "client.arrays.variable",
    "connect": "client.context",
    "device": "client.dispatch.scope",
    "fetch": "client.arrays.fetch",
    "call": "client.arrays.user_code",
    "map_blocks": "client.arrays.user_code",
    "resplit": "client.arrays.resplit",
    "glob": "client.arrays.files",
    "load": "client.arrays.files",
    "save": "client.arrays.files",
    "open_dataset": "_datasets",
    "register_op": "_custom_ops",
    "register_device": "ops.plugins",
    "load_plugin": "ops.plugins",
    "GradientTape": "client.autodiff.tape",
    "grad": "client.autodiff.functional",
    "value_and_grad": "client.autodiff.functional",
    "custom_gradient": "client.autodiff.custom",
    "stop_gradient": "client.autodiff.custom",
    "register_gradient": "client.autodiff.custom",
    "not_differentiable": "client.autodiff.custom",
    "function": "client.tracing.function",
    "register_engine": "client.tracing.engines",
}


def _public() -> list[str]:
    return _builtins.sorted([*_MODULES, *_HOMES, *_standard(), *_numpys()])


def _standard() -> list[str]:
    return _builtins.list(_importlib.import_module("farhand._namespace").__all__)


def _numpys() -> dict[str, object]:
    return _builtins.dict(_importlib.import_module("farhand._numpy").PUBLIC)


def _load_client() -> None:
    for module in ("client.context", "_namespace"):
        _importlib.import_module(f"farhand.{module}")


def __dir__() -> list[str]:
    return _public()


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            found = _importlib.import_module(f"farhand.{name}")
        elif name in _HOMES:
            found = getattr(_importlib.import_module(f"farhand.{_HOMES[name]}"), name)
        elif name == "_apply":
            found = _importlib.import_module("farhand.client.arrays.apply").apply
        elif name == "__version__":
            found = _importlib.import_module("farhand.protos.version").VERSION
        elif name == "__all__":
            found = _public()
        elif (not name.startswith("_") or name.startswith("__array")) and name in _standard():
            found = getattr(_importlib.import_module("farhand._namespace"), name)
        elif name in ("_numpy", "_xarray"):
            found = _importlib.import_module(f"farhand.{name}")
        elif not name.startswith("_") and name in _numpys():
            found = _numpys()[name]
        else:
            raise AttributeError(f"module 'farhand' has no attribute {name!r}")
        if name == "LocalCluster":  # Its user is about to need the client, which can load while the workers do.
            _importlib.import_module(found.__module__).WHILE_STARTING[:] = [_load_client]
        globals()[name] = found
        return found

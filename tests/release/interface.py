"""Describes farhand's public interface as plain data.

Run under a release, as `python interface.py FOLDER`, it records that release: its interface, pickles and a checkpoint.
"""

import argparse
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import farhand as fh

COMMANDS = ("demo", "keygen", "status", "up", "worker")
TASK = "/job:worker/replica:0/task:0"
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
_NOT_METHODS = {"__annotate_func__", "__subclasshook__", "__init_subclass__", "__class_getitem__"}


def parameters(function):
    """Each one's "name KIND", with " = default" if it has one. None for a function that is not farhand's own Python."""
    if not inspect.isfunction(function):
        return None
    return [
        f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" = {_default(each.default)}")
        for each in inspect.signature(function).parameters.values()
    ]


def _default(value):
    return "<object>" if " at 0x" in repr(value) else repr(value)


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("farhand")]
    for name in sorted({name for base in own for name in (*vars(base), *inspect.get_annotations(base))}):
        member = getattr(kind, name, None)
        special = name.startswith("__") and name not in _NOT_METHODS and inspect.isfunction(member)
        if special or not name.startswith("_") or name == "_repr_html_":
            yield name, member


def _walk(name, thing):
    yield name, parameters(thing)
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from _walk(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        yield from ((f"{name}.{member}", parameters(value)) for member, value in _members(thing))


def _flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"farhand._cli.{command}").add_arguments(parser)
    for action in parser._actions:
        for flag in action.option_strings or [action.dest]:
            # What takes any number of words accepts every command line that one or more did.
            takes, required = ("+", True) if action.nargs == "*" else (action.nargs, action.required)
            yield f"farhand {command} {flag}", [f"takes {takes}", f"required {required}"]


def _handed(context):
    """Objects whose classes users get to see, whether or not they can import them."""
    x = fh.ones(2, device=TASK)
    function = fh.function(lambda x: x + 1)
    graph = function.trace(x)
    return {
        "stats": context.stats(TASK),
        "debug_info": x.debug_info(),
        "function": function,
        "graph": graph,
        "node": graph.nodes[0],
        "slot": graph.inputs[0],
        "remote_object": fh.call(dict, device=TASK, keep=True),
        "namespace_info": fh.__array_namespace_info__(),
    }


def describe(context):
    """Each public name, with its parameters."""
    found = dict(_walk("fh", fh))
    for name, thing in _handed(context).items():
        found |= dict(_walk(f"<{name}>", type(thing)))
    for command in COMMANDS:
        found |= dict(_flags(command))
    plugin = importlib.import_module("farhand.testing.plugin")
    fixtures = (name for name, value in vars(plugin).items() if "fixture" in type(value).__name__.lower())
    return found | {f"fixture {name}": None for name in fixtures if not name.startswith("_")}


def breaks(released, present):
    """How a program that was written against `released` could fail on `present`."""
    for name, before in released.items():
        if name not in present:
            yield f"{name} is gone"
        elif before is not None and not _accepts(present[name] or [], before):
            yield f"{name} took {before}, and now takes {present[name]}"


def _accepts(now, before):
    positional = [each for each in before if "POSITIONAL" in each and "VAR_" not in each]
    # What had to be given by name still can be, if it may now also be given by position.
    by_name = {each.replace(" KEYWORD_ONLY", " POSITIONAL_OR_KEYWORD"): each for each in before}
    now = [*now[: len(positional)], *(by_name.get(each, each) for each in now[len(positional) :])]
    added = [each for each in now if each not in before]
    optional = all(" = " in each or each.endswith(_VARIADIC) for each in added)
    return now[: len(positional)] == positional and set(before) <= set(now) and optional


def picklable(context):
    """What users could pickle."""
    handed = _handed(context)
    generator = fh.random.default_rng(5, device=TASK)
    generator.random(1)
    try:
        fh.ones(2, device=TASK)[fh.asarray([5], device=TASK)].numpy()
    except IndexError as error:
        remote_error = type(error)("index 5 is out of bounds", task=TASK)
    return {
        "device": fh.Device(TASK),
        "spec": fh.ClusterSpec({"worker": ["localhost:7001"], "ps": {3: "localhost:7002"}}),
        "error": fh.errors.StaleHandleError("it has restarted", task=TASK),
        "remote_error": remote_error,
        "server_def": fh.protos.ServerDef(job_name="worker", task_index=2),
        "generator": generator,
        "stats": type(handed["stats"])(1, 2, 3, 4, 5),
        "debug_info": handed["debug_info"],
        "slot": handed["slot"],
        "fetched_result": fh.fetch(fh.unique_counts(fh.asarray([1, 1], device=TASK))),
        "function": fh.sum,
        "classes": (fh.Tensor, fh.Variable, fh.Context, fh.LocalCluster, fh.Server, fh.GradientTape),
        "functions": (fh.connect, fh.fetch, fh.call, fh.load, fh.save, fh.glob, fh.device, fh.grad, fh.function),
    }


def state(fill):
    """What the recorded checkpoint holds with `fill` 1. With 0, it is a state to restore into."""
    generator = fh.random.default_rng(7 * fill)
    for _ in range(fill):
        generator.random(1)
    return {
        "variable": fh.Variable(np.arange(6, dtype=np.float32).reshape(2, 3) * fill, device=TASK),
        "tensors": (fh.asarray([1 + 2j * fill], device=TASK), fh.asarray(bool(fill))),
        "named": fh.linalg.slogdet(fh.eye(2, device=TASK) * (1 + fill)),
        "array": np.asfortranarray(np.arange(4).reshape(2, 2)) * fill,
        "plain": [3 * fill, 0.5 * fill, "naïve" * fill, None],
        "generator": generator,
    }


def record(folder):
    with fh.LocalCluster({"worker": 1}) as cluster, fh.connect(cluster) as context:
        (folder / "pickles").mkdir(parents=True)
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(describe(context).items()))
        (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for name, thing in picklable(context).items():
            (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(thing))
        fh.checkpoint.save(folder / "checkpoint", state(1))


if __name__ == "__main__":
    record(Path(sys.argv[1]))

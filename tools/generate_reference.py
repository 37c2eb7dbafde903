"""Generates docs/reference.md from the docstrings. With --check, only reports whether it is out of date."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from google.protobuf.message import Message

import farhand as fh
from farhand import linalg
from farhand._namespace import dtypes, inspection, sets
from farhand.cluster.launch.injection import Injection
from farhand.distribute._attempt import PerWorker
from farhand.distribute._mirrored import MirroredVariable
from farhand.distribute._strategy import PerReplica
from farhand.testing import plugin
from farhand.testing._chaos import Chaos

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference.md"
PROTO = ROOT / "protos" / "cluster.proto"

INTRODUCTION = """\
# Reference

Every public name, with its signature and docstring. `fh` is `import farhand as fh`. This page is generated: change the
docstring, then run `make reference`. [Arrays](arrays.md) says where farhand differs from NumPy."""

# Classes that no `__all__` names, but whose objects users are handed.
RETURNED: tuple[type, ...] = (
    dtypes.FloatInfo,
    inspection.Info,
    sets.UniqueAllResult,
    sets.UniqueCountsResult,
    sets.UniqueInverseResult,
    linalg.EigResult,
    linalg.QRResult,
    linalg.SlogdetResult,
    linalg.SVDResult,
    MirroredVariable,
    PerReplica,
    PerWorker,
    Injection,
    Chaos,
)

# What a class has in common with its model is described once, under the model.
MODELS: dict[type, type] = {fh.Variable: fh.Tensor, MirroredVariable: fh.Variable}

# What cannot carry a docstring of ours.
DESCRIPTIONS = {
    "fh.__array_api_version__": f"The version of the Array API standard that `fh` follows: {fh.__array_api_version__}.",
    "fh.e": "The base of the natural logarithm, as a Python float.",
    "fh.inf": "Positive infinity, as a Python float.",
    "fh.nan": "Not a number, as a Python float.",
    "fh.newaxis": "`None`. In an index it adds an axis of length 1.",
    "fh.pi": "Half a turn in radians, as a Python float.",
    "fh.protos.ClusterDef": "The jobs of a cluster.",
    "fh.protos.ClusterDeviceFilters": "The device filters of each job that has some.",
    "fh.protos.JobDeviceFilters": "The device filters of one job's tasks, by task index.",
}
DTYPE_KINDS = {
    "b": "booleans",
    "i": "signed integers",
    "u": "unsigned integers",
    "f": "floats",
    "c": "complex numbers",
}

# Special methods that are not listed. The class's own entry covers making one, and the rest do what they do anywhere.
ROUTINE = {
    *("__init__", "__new__", "__post_init__", "__get__", "__setattr__", "__delattr__", "__hash__", "__reduce__"),
    *("__repr__", "__str__", "__annotate__", "__annotate_func__"),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One public name. `doc` is empty if it has no docstring of its own, and `notes` are facts read from the code."""

    name: str
    signature: str
    doc: str
    notes: tuple[str, ...] = ()
    members: tuple[Entry, ...] = ()


def own_doc(thing: Any) -> str:
    """Its docstring, unless that is inherited or is the signature that a dataclass or a named tuple makes up."""
    doc = inspect.cleandoc(thing.__doc__ or "").strip()
    return "" if inspect.isclass(thing) and (doc == thing.__name__ or doc.startswith(f"{thing.__name__}(")) else doc


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _default(value: object) -> object:
    """Only plain values are shown, since the repr of others may hold an address or vary between versions."""
    plain = value is None or type(value) in (bool, int, float, str) or (isinstance(value, tuple) and not value)
    return value if plain or value is inspect.Parameter.empty else _Verbatim("...")


def signature(function: Any, *, method: bool = False) -> str:
    """Its parameters, without annotations and without a method's first."""
    parameters = list(inspect.signature(function).parameters.values())[method:]
    return str(inspect.Signature([p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]))


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] == "farhand"


def _is_written(member: Any) -> bool:
    """Whether it is a function in farhand's source, and not one that a dataclass or a named tuple brings."""
    return inspect.isfunction(member) and _is_ours(member) and not member.__code__.co_filename.startswith("<")


def _attributes(kind: type) -> dict[str, Any]:
    found = {name: value for base in reversed(kind.__mro__) if _is_ours(base) for name, value in vars(base).items()}
    return {name: getattr(kind, name) if name == "__exit__" else value for name, value in found.items()}


def _members(kind: type) -> Iterator[Entry]:
    for name, member in sorted(_attributes(kind).items(), key=lambda item: (item[0].startswith("_"), item[0].lower())):
        if name.startswith("_") and not (name.endswith("__") and name not in ROUTINE and _is_written(member)):
            continue
        if isinstance(member, classmethod | staticmethod):
            yield Entry(name, signature(getattr(kind, name)), own_doc(member.__func__))
        elif inspect.isfunction(member):
            yield Entry(name, signature(member, method=True), own_doc(member))
        elif isinstance(member, property | functools.cached_property):
            yield Entry(name, "", own_doc(member))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _class(name: str, kind: type) -> Entry:
    members, notes = list(_members(kind)), []
    if issubclass(kind, fh.errors.Error):
        bases = [base.__name__ for base in kind.__bases__]
        return Entry(name, "", own_doc(kind), (f"Bases: {_listed(bases)}. Code: `{kind.code.name}`.",), tuple(members))
    if fields := [field for field in inspect.get_annotations(kind) if not field.startswith("_")]:
        notes.append(f"Fields: {_listed(fields)}.")
    if model := MODELS.get(kind):
        ours, theirs = _attributes(kind), _attributes(model)
        members = [member for member in members if ours[member.name] is not theirs.get(member.name)]
        lacking = [member.name for member in _members(model) if member.name not in ours]
        but = f", except {_listed(lacking)}" if lacking else ""
        notes.append(f"Besides those below, it has the members of `fh.{model.__name__}`{but}.")
    made_by_farhand = kind in (*RETURNED, fh.Context, fh.Function, fh.RemoteObject, fh.Tensor)
    constructor = _attributes(kind).get("__init__", kind.__new__)
    parameters = "" if made_by_farhand else signature(constructor, method=True)
    return Entry(name, parameters, own_doc(kind), tuple(notes), tuple(members))


def _comment(lines: str) -> str:
    return " ".join(line.strip().removeprefix("// ") for line in lines.splitlines())


def _message(name: str, kind: type[Message]) -> Entry:
    """A protobuf message, described by the comments in its .proto file."""
    found = re.search(rf"((?:^//.*\n)*)^message {kind.__name__} {{\n((?:.*\n)*?)}}", PROTO.read_text(), re.MULTILINE)
    assert found, f"{name} is not in {PROTO.name}"
    fields = re.findall(r"((?:^  //.*\n)*)^  (\w.*) (\w+) = \d+;", found[2], re.MULTILINE)
    notes = [f"Field `{field}` is `{of}`. {_comment(comment)}".strip() for comment, of, field in fields]
    return Entry(name, "", _comment(found[1]) or DESCRIPTIONS.get(name, ""), tuple(notes))


def _entry(name: str, thing: Any) -> Entry:
    if not inspect.isclass(thing):
        if callable(thing):
            return Entry(name, signature(thing), own_doc(thing))
        return Entry(name, "", DESCRIPTIONS.get(name, ""))
    if issubclass(thing, np.generic):
        dtype = np.dtype(thing)
        return Entry(name, "", f"NumPy's own dtype for {DTYPE_KINDS[dtype.kind]} of {8 * dtype.itemsize} bits.")
    return _message(name, thing) if issubclass(thing, Message) else _class(name, thing)


def _module(name: str, module: ModuleType) -> Iterator[Entry]:
    """The module's section, then those of its classes that have members, then those of its submodules."""
    things = {f"{name}.{each}": getattr(module, each) for each in sorted(module.__all__, key=lambda n: (n.lower(), n))}
    entries = [_entry(each, thing) for each, thing in things.items() if not inspect.ismodule(thing)]
    yield Entry(name, "", own_doc(module), members=tuple(entry for entry in entries if not entry.members))
    yield from (entry for entry in entries if entry.members)
    for each, thing in things.items():
        if inspect.ismodule(thing):
            yield from _module(each, thing)


def _fixtures() -> Iterator[Entry]:
    for name, value in sorted(vars(plugin).items()):
        # A fixture is a marked function before pytest 8.4, and an object of its own from then on.
        is_fixture = hasattr(value, "_pytestfixturefunction") or "Fixture" in type(value).__name__
        if is_fixture and not name.startswith("_"):
            yield Entry(name, "", own_doc(inspect.unwrap(value)))


def sections() -> list[Entry]:
    """The whole public interface, in the order of the page."""
    returned = tuple(_class(kind.__name__, kind) for kind in RETURNED)
    return [
        *_module("fh", fh),
        Entry("Returned objects", "", "Classes that farhand hands out and you do not import.", members=returned),
        Entry("Fixtures", "", "pytest finds these wherever farhand is installed.", members=tuple(_fixtures())),
    ]


def undocumented(entries: Iterable[Entry], within: str = "") -> Iterator[str]:
    """The names that have no docstring of their own."""
    for entry in entries:
        if not entry.doc:
            yield within + entry.name
        yield from undocumented(entry.members, f"{within}{entry.name}: ")


def as_text(paragraph: str) -> str:
    """One line of Markdown in which only the paragraph's code spans are markup."""
    parts = re.split(r"(`[^`]+`)", " ".join(paragraph.split()))
    parts[::2] = [re.sub(r"[\\`*<\[&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", part) for part in parts[::2]]
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+#>]))", r"\1\\", "".join(parts))


def _blocks(entry: Entry) -> list[str]:
    """Its paragraphs. An indented one is an example, and keeps its layout."""
    paragraphs = [paragraph for paragraph in (*re.split(r"\n\s*\n", entry.doc), " ".join(entry.notes)) if paragraph]
    return [f"```text\n{textwrap.dedent(each)}\n```" if each.startswith(" ") else as_text(each) for each in paragraphs]


def _item(entry: Entry) -> str:
    first, *rest = _blocks(entry) or [""]
    text = "\n\n".join([f"`{entry.name}{entry.signature}`: {first}", *rest])
    return "- " + textwrap.indent("\n".join([text, *map(_item, entry.members)]), "  ").lstrip()


def render(entries: Sequence[Entry]) -> str:
    """The page."""
    links = [f"[{entry.name}](#{entry.name.lower().replace('.', '').replace(' ', '-')})" for entry in entries]
    blocks = [INTRODUCTION, ",\n".join(links)]
    for entry in entries:
        blocks.append(f"## {entry.name}")
        if entry.signature:
            blocks.append(f"`{entry.name}{entry.signature}`")
        blocks += [*_blocks(entry), "\n".join(map(_item, entry.members))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if the page is out of date")
    check = parser.parse_args().check
    entries = sections()
    if missing := list(undocumented(entries)):
        print("These have no docstring of their own:", *missing, sep="\n  ", file=sys.stderr)
        return 1
    wanted = render(entries)
    if not check:
        PAGE.write_text(wanted, encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != wanted:
        print(f"docs/{PAGE.name} is out of date. Run: make reference", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

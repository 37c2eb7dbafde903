"""The shape of the source, beyond the layers that import-linter checks."""

import ast
from collections import Counter

import pytest

from support import ROOT

CORE = ("client", "cluster", "worker")
MAX_CIRCLE, MAX_FILES = 6, 25
# Underscored names that are no class's secret: Python's own, and the namespace's `xp._apply` and the like.
NOT_FIELDS = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace", "_apply", "_numpy", "_xarray"}
# Those of gRPC and xarray. Each module's docstring gives the reason.
FOREIGN = {("cluster/transport/duplex.py", "_channel"), ("api/_xarray/detours.py", "_data")} | {
    ("api/_xarray/grouping.py", field)
    for field in ("_data", "_dim", "_group_dim", "_maybe_reindex", "_maybe_unstack", "_obj", "_restore_dim_order")
}


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py") if "_pb2" not in path.name)
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


def circles(trees):
    """Each set of files that import one another, in functions and for type checking too."""
    files = {"farhand." + name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in trees}
    reach = {name: set() for name in trees}
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                reach[name] |= {files.get(f"{node.module}.{x.name}") or files.get(node.module) for x in node.names}
            elif isinstance(node, ast.Import):
                reach[name] |= {files.get(alias.name) for alias in node.names}
    for middle in trees:
        for reached in reach.values():
            if middle in reached:
                reached |= reach[middle]
    return {frozenset(other for other in reach[name] if other and name in reach[other]) for name in trees}


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def trespasses(tree):
    """The private attributes that a module uses of objects whose class it does not define."""
    defined = set()
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.Attribute) and is_own(node):
                defined.add(node.attr)
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return {name for name in used - defined - NOT_FIELDS if name.startswith("_") and not name.endswith("__")}


def test_no_import_circle_is_large():
    assert [sorted(circle) for circle in circles(sources(*CORE)) if len(circle) > MAX_CIRCLE] == []


def test_a_circle_is_found_through_any_kind_of_import():
    code = {
        "client/a.py": "from farhand.client import b",
        "client/b.py": "if TYPE_CHECKING:\n    from farhand.client.c import C",
        "client/c.py": "def f():\n    import farhand.client.a",
        "client/d.py": "from farhand.client import a",
    }
    assert circles({name: ast.parse(text) for name, text in code.items()}) == {frozenset(), frozenset(list(code)[:3])}


def test_no_folder_is_crowded():
    counts = Counter(path.parent for folder in (*CORE, "tests") for path in (ROOT / folder).rglob("*.py"))
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


def test_no_module_reaches_into_another_classs_private_fields():
    found = {(name, field) for name, tree in sources(*CORE, "api", "ops").items() for field in trespasses(tree)}
    assert found == FOREIGN


@pytest.mark.parametrize(
    ("code", "found"), [("x._a", {"_a"}), ("class A:\n    def f(self, other):\n        self._a = other._a", set())]
)
def test_a_trespass_is_found(code, found):
    assert trespasses(ast.parse(code)) == found


def test_no_method_is_replaced_at_run_time():
    """mypy refuses that, so it shows as a comment that silences mypy. api/_xarray/detours.py wraps one of xarray's."""
    assert [name for name in sources(*CORE, "api", "ops") if "method-assign" in (ROOT / name).read_text()] == []

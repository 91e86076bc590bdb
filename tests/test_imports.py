"""Imports run one way, those inside functions too, and no folder is crowded."""

import ast
import graphlib
from collections import Counter

import pytest

from tests.support.processes import ROOT

# A module may import from its own layer and from earlier ones. It belongs to the longest name that it begins with.
LAYERS = [
    *("version", "errors", "limits", "files", "garbage", "caching", "torch_internals", "profiling", "fused_kernels"),
    *("cluster", "plan", "report"),
    *("ir", "sharding", "regions", "passes", "capture", "cost"),
    *("search.pins", "search.shared", "search.context", "search.inner", "search.outer", "search"),
    *("lower", "runtime.distributed", "runtime.state", "runtime", "weights"),
    *("api", "api.auto_parallel", "cli", "__init__", "__main__"),
]
# What each of these does not need, though it comes earlier.
UNKNOWN_TO = {
    "ir": ("cluster", "plan"),
    "sharding": ("cluster", "plan"),
    "regions": ("cluster", "plan"),
    "passes": ("cluster", "plan"),
    "capture": ("cluster", "plan"),
    "lower": ("cost", "search"),
    "runtime": ("search",),
    "weights": ("cost", "search"),
}
# A plan shows itself, and a cluster measures itself. They import what that takes only when asked to.
LAZY_AND_UPWARD = {
    ("plan.plan", "report.page"),
    ("plan.plan", "report.text"),
    ("cluster.cluster", "cluster.detect"),
    ("cluster.cluster", "runtime.distributed.calibration"),
}
PACKAGE = ROOT / "stageplan"
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(source):
    """Each of stageplan's modules that is imported, and whether that is inside a function."""
    tree = ast.parse(source)
    lazy = {node for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) for node in ast.walk(each)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for _, *parts in (path.split(".") for path in paths if path.partition(".")[0] == "stageplan"):
            prefixes = [parts[:count] for count in range(len(parts), -1, -1)]
            names = (".".join([*prefix, *last]) for prefix in prefixes for last in ([], ["__init__"]))
            yield next(name for name in names if name in MODULES), node in lazy


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def forbidden(module, source):
    unknown = UNKNOWN_TO.get(module.partition(".")[0], ())
    return {
        other
        for other, is_lazy in imports(source)
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(module)) or other.partition(".")[0] in unknown
        if not (is_lazy and (module, other) in LAZY_AND_UPWARD)
    }


def test_no_module_imports_from_a_later_layer():
    found = {module: forbidden(module, path.read_text("utf-8")) for module, path in MODULES.items()}
    assert {module: others for module, others in found.items() if others} == {}


@pytest.mark.parametrize(
    ("module", "source", "other"),
    [
        ("ir.graph", "def f():\n    from stageplan.capture.task import Task", "capture.task"),
        ("lower.stage", "from stageplan.search.inner import ilp", "search.inner.ilp"),
        ("plan.plan", "import stageplan.report.page", "report.page"),
        ("cost.cost", "from stageplan import Planner", "__init__"),
    ],
)
def test_a_wrong_import_is_found(module, source, other):
    assert forbidden(module, source) == {other}


def test_no_modules_import_each_other():
    needs = {
        module: {other for other, _ in imports(path.read_text("utf-8")) if (module, other) not in LAZY_AND_UPWARD}
        for module, path in MODULES.items()
    }
    graphlib.TopologicalSorter(needs).prepare()  # raises, and names a cycle
    assert "ir.values" in needs["lower.stage"]


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in MODULES.values() if not path.name.startswith("__"))
    assert {folder.name: count for folder, count in counts.items() if count > 14} == {}

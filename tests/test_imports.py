"""Imports run one way, those inside functions too, no folder is crowded, and foreign names stay in their places."""

import ast
import graphlib
import re
from collections import Counter

import pytest
import torch

from tests.support.processes import ROOT

# A module may import from its own layer and from earlier ones. It belongs to the longest name that it begins with.
LAYERS = [
    *("version", "errors", "limits", "files", "garbage", "caching", "torch_internals", "profiling", "fused_kernels"),
    *("modules", "integrations"),
    *("cluster", "plan", "report"),
    *("ir", "sharding", "regions", "integrations.quantised", "passes", "capture", "cost"),
    *("search.pins", "search.shared", "search.context", "search.inner", "search.outer", "search"),
    *("integrations.optimizers", "lower", "runtime.distributed", "runtime.state", "runtime"),
    *("integrations.adapters", "integrations.lora", "weights"),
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
    "integrations": ("cost", "search"),
}
# A plan shows itself, and a cluster measures itself. They import what that takes only when asked to.
LAZY_AND_UPWARD = {
    ("plan.plan", "report.page"),
    ("plan.plan", "report.text"),
    ("cluster.cluster", "cluster.detect"),
    ("cluster.cluster", "runtime.measuring.calibration"),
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
    assert "lower.codegen" in needs["lower.stage"]


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in MODULES.values() if not path.name.startswith("__"))
    assert {folder.name: count for folder, count in counts.items() if count > 14} == {}


# These are there to adapt transformers, peft and TRL: their models, their trainers, and their configs as arguments.
ADAPTERS = ("integrations.", "api.trainer.", "cli.configs", "cli.models")
LIBRARIES = {"transformers", "peft", "trl", "accelerate", "huggingface_hub"}
THEIR_ATTRIBUTES = {
    "use_cache",
    "generation_config",
    "peft_config",
    "base_model_prefix",
    "get_base_model",
    "base_layer",
}
PYTHONS_PRIVATE_NAMES = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_current_frames", "_exit"}
TORCHS_OBJECTS = torch, torch.Tensor, torch.nn.Module(), torch.nn.Transformer, torch.optim.Optimizer
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in MODULES.items()}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def modules_imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


def attributes_used(tree):
    """With a dot, or by name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "delattr"):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


OWN_NAMES = {name for tree in TREES.values() for name in names_defined(tree)} | PYTHONS_PRIVATE_NAMES


def is_private_to_torch(text):
    """An aten operator's name does not count: that is data of a traced graph, which is compared and never called."""
    is_an_attribute = is_private(text) and any(hasattr(each, text) for each in TORCHS_OBJECTS)
    return re.match(r"torch(\.\w+)*\._[a-zA-Z]", text) or (is_an_attribute and not hasattr(torch.ops.aten, text))


def private_names(tree, is_adapter):
    """An adapter may use the private attributes of the library that it adapts."""
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    attributes = {name for name in attributes_used(tree) if is_private(name)} - OWN_NAMES
    found = {text for text in (*texts, *attributes, *modules_imported(tree)) if is_private_to_torch(text)}
    return found if is_adapter else found | attributes


def foreign_names(tree):
    packages = {path.partition(".")[0] for path in modules_imported(tree)}
    return (packages & LIBRARIES) | THEIR_ATTRIBUTES.intersection(attributes_used(tree))


def test_torchs_private_names_are_in_one_file():
    found = {module: private_names(tree, module.startswith(ADAPTERS)) for module, tree in TREES.items()}
    assert found.pop("torch_internals") and {module: names for module, names in found.items() if names} == {}


def test_only_the_adapters_know_transformers_and_peft():
    found = {module: foreign_names(tree) for module, tree in TREES.items() if not module.startswith(ADAPTERS)}
    assert {module: names for module, names in found.items() if names and module != "torch_internals"} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from torch.utils import _pytree", "torch.utils._pytree"),
        ("aten._grouped_mm.default", "_grouped_mm"),
        ("getattr(tensor, '_local_tensor')", "_local_tensor"),
        ("NAMES = ['shape', '_backward_hooks']", "_backward_hooks"),
        ("def f():\n    from peft.utils import other", "peft"),
        ("hasattr(model, 'base_model_prefix')", "base_model_prefix"),
        ("model._init_weights(module)", "_init_weights"),
    ],
)
def test_a_stray_name_is_found(source, name):
    tree = ast.parse(source)
    assert private_names(tree, is_adapter=False) | foreign_names(tree) == {name}

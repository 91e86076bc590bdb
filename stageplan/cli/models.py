"""Builds the model and the batch that MODEL stands for."""

import pkgutil
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.api.arguments import require
from stageplan.api.example import Example
from stageplan.capture.batch import Batch
from stageplan.capture.task import Task
from stageplan.cli import script
from stageplan.cli.configs import FUNCTION_INSTEAD, build, read_config, with_plain_attention
from stageplan.cli.flags import Dtype, SearchFlags
from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError, described
from stageplan.integrations.optimizers import kind_of
from stageplan.integrations.quantised import Quantisation
from stageplan.integrations.tracing import without_hub_kernels
from stageplan.ir import Graph
from stageplan.runtime.distributed.job import Job

_FUNCTION = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*")
IN_THE_PLAN = ("mp_policy", "compile", "optimizer", "quantize")
_OPTIONS = ("target", "loss_fn", "batch_dims", "rules", *IN_THE_PLAN)
_BYTES = 256  # a trial's tokens stay below this
_NEXT_TOKEN = ("ForCausalLM", "LMHeadModel")
_LABEL_FOR_EACH_TOKEN = (*_NEXT_TOKEN, "ForMaskedLM", "ForConditionalGeneration", "TokenClassification")
_LABEL_FOR_EACH_ROW = ("ForSequenceClassification", "ForImageClassification")


@dataclass(frozen=True)
class LoadedModel:
    model: nn.Module
    inputs: Any
    model_code: script.Code
    """How a training script makes the model again."""
    data_code: Callable[[Graph], script.Code]
    """How it makes batches, for a model with that graph."""
    options: Mapping[str, Any] = field(default_factory=dict)
    classes: Mapping[str, int] = field(default_factory=dict)
    """For inputs that hold ids or labels: how many there are to choose from."""


def is_function(name: str) -> bool:
    return bool(_FUNCTION.fullmatch(name))


def load(name: str, rows: int | None, length: int | None, usual: tuple[int, int] | None = None) -> LoadedModel:
    """`usual` has the rows and the length to take where they are needed and not given."""
    if re.search(r"\.py(:|$)", name):
        raise InputError(f"{name} names a Python file. Name its module and a function, as in {Path(name).stem}:build.")
    if not is_function(name):
        return _from_config(name, rows, length, usual)
    if rows or length:
        raise InputError(f"{name} gives its own inputs, so leave out --batch and --seq-len.")
    return _from_function(name)


def load_for(name: str, given: SearchFlags, cluster: Cluster) -> tuple[LoadedModel, dict[str, Any]]:
    """With the options for `Planner`. A flag comes before what a function has returned."""
    source = load(name, given.batch, given.seq_len)
    options: dict[str, Any] = {"mp_policy": policy_for(None, cluster), **source.options}
    options |= {"mp_policy": policy_for(given.dtype, cluster)} if given.dtype else {}
    options |= {"compile": True} if given.compile else {}
    options |= {"quantize": given.quantize.lower()} if given.quantize else {}
    options |= {"optimizer": given.optimizer} if given.optimizer else {}
    return with_lora(source, given.lora, options["mp_policy"]) if given.lora else source, options


def with_lora(source: LoadedModel, rank: int, policy: MixedPrecisionPolicy | None) -> LoadedModel:
    """The frozen weights rest in the dtype that they compute in."""
    try:
        import peft
    except ImportError as error:
        raise InputError("--lora needs peft. Run: pip install peft") from error
    require("mp_policy", policy, MixedPrecisionPolicy | None)
    dtype = policy.param_dtype if policy else None
    for parameter in source.model.parameters() if dtype else ():
        parameter.data = parameter.data.to(dtype if parameter.is_floating_point() else None)
    try:
        model = peft.get_peft_model(source.model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    except ValueError as error:
        raise InputError(f"Cannot add LoRA to {type(source.model).__name__}: {error}") from error
    return replace(source, model=model, model_code=script.with_lora(source.model_code, rank, dtype))


def example_of(job: Job, model: nn.Module, inputs: object, options: Mapping[str, Any]) -> tuple[Example, Batch]:
    """The model, captured on every rank as `parallelize` would with these options, and its batch."""
    task = Task(model, options.get("loss_fn"), options.get("mp_policy"), options.get("rules", ()), master_weights=True)
    task = replace(task, optimizer=kind_of(options.get("optimizer", "adamw")))
    quantisation = job.together(lambda: Quantisation(model, options.get("quantize")))
    quantisation.swap()  # a benchmark makes up its weights
    target, batch_dims, compile = map(options.get, ("target", "batch_dims", "compile"))
    without_hub_kernels(model)
    example = job.together(lambda: Example.of(task, inputs, target, batch_dims, job.device, compile, quantisation))
    return example, Batch.of(inputs, target, batch_dims, model=model)


def policy_for(dtype: Dtype | None, cluster: Cluster) -> MixedPrecisionPolicy | None:
    dtype = dtype or (Dtype.float32 if cluster.device.kind == "cpu" else Dtype.bfloat16)
    return None if dtype == Dtype.float32 else MixedPrecisionPolicy(getattr(torch, dtype.value))


def _from_function(name: str) -> LoadedModel:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot find {name}: {error}. Run this where Python can import it.") from error
    try:
        result = function()
    except Exception as error:
        own = [each for each in traceback.extract_tb(error.__traceback__) if each.name == function.__name__]
        where = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InputError(f"{name} raised {described(error)}{where}") from error
    if not isinstance(result, tuple) or len(result) not in (2, 3) or not isinstance(result[0], nn.Module):
        raise InputError(
            f"{name} must return (model, inputs) or (model, inputs, options), not {type(result).__name__}."
        )
    model, inputs, options = result[0], result[1], result[2] if len(result) == 3 else {}
    if not isinstance(options, Mapping) or not set(options) <= set(_OPTIONS):
        raise InputError(f"The options that {name} returns must be a dict with some of {', '.join(_OPTIONS)}.")
    module, _, called = name.partition(":")
    passed_on = [key for key in options if key not in IN_THE_PLAN]
    model_code = script.model_from_function(module, called, len(result) == 3, passed_on)
    return LoadedModel(model, inputs, model_code, lambda _: script.example_data("target" in options), options)


def _from_config(name: str, rows: int | None, length: int | None, usual: tuple[int, int] | None) -> LoadedModel:
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{name} needs transformers. Run: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    config, reading = read_config(name)
    kinds = [kind for kind in config.architectures or () if kind.endswith(_LABEL_FOR_EACH_TOKEN + _LABEL_FOR_EACH_ROW)]
    kind = next((getattr(transformers, kind) for kind in kinds if hasattr(transformers, kind)), None)
    takes_more = any("vision" in part or "audio" in part for part in config.sub_configs)
    is_decoder = takes_more and not config.is_encoder_decoder
    multimodal = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None) if is_decoder else None
    kind = kind or multimodal or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise InputError(f"{name} is not a language model or a classifier. {FUNCTION_INSTEAD}")
    if takes_more:
        warnings.warn(
            f"{name} is planned for text alone. To plan for pictures or sound too: {FUNCTION_INSTEAD}", stacklevel=1
        )
    reading = with_plain_attention(config, reading)
    model = build(name, kind, config)
    if usual:
        rows, length = rows or usual[0], length or (usual[1] if model.main_input_name == "input_ids" else None)
    columns = _columns(model, rows, length)
    inputs = {
        key: torch.zeros(shape, dtype=torch.long if classes else torch.float32, device="meta")
        for key, (shape, classes) in columns.items()
    }

    def data_code(graph: Graph) -> script.Code:
        if not kind.__name__.endswith(_NEXT_TOKEN) and kind is not multimodal:
            return script.random_data(columns)
        assert rows and length
        tokenizer, vocabulary = _if_it_has(name, "tokenizer*.json"), columns["labels"].classes or 0
        return script.text_data(rows, length, tokenizer, vocabulary, _shifts_labels(graph))

    model_code = script.model_from_config(reading, kind.__name__, _if_it_has(name, "*.safetensors"))
    classes = {key: column.classes for key, column in columns.items() if column.classes}
    return LoadedModel(model, inputs, model_code, data_code, classes=classes)


def _shifts_labels(graph: Graph) -> bool:
    """Whether the model drops each row's first label. One that does not would learn to copy its input."""
    users = graph.descendants([graph.inputs["labels"]])
    return any(user.is_a("slice", "narrow", "roll") and user.output not in graph.staged for user in users)


def _if_it_has(name: str, files: str) -> str | None:
    """The folder, if it holds such files. A model on the hub is taken to have them."""
    path = Path(name).expanduser()
    if not path.exists():
        return name
    folder = path if path.is_dir() else path.parent
    is_the_folders_model = path.is_dir() or path.name == "config.json"
    return str(folder) if is_the_folders_model and any(folder.glob(files)) else None


def _columns(model: Any, rows: int | None, length: int | None) -> dict[str, script.Column]:
    """The main input and the labels."""
    config, key, kind = model.config, model.main_input_name, type(model).__name__
    if key not in ("input_ids", "pixel_values"):
        raise InputError(f"{kind} takes {key}, whose shape no flag gives. {FUNCTION_INSTEAD}")
    if rows is None or (length is None and key == "input_ids"):
        raise InputError("Give the size of a whole batch, such as --batch 512 --seq-len 8192.")
    if key == "pixel_values":
        if length:
            raise InputError(f"{kind} takes images of its config's size, so leave out --seq-len.")
        side = getattr(config, "image_size", 224)
        image = (config.num_channels, *(side if isinstance(side, list | tuple) else (side, side)))
        return {key: script.Column((rows, *image)), "labels": script.Column((rows,), config.num_labels)}
    assert length
    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or _BYTES
    ids = labels = script.Column((rows, length), min(vocabulary, _BYTES))
    if getattr(config, "problem_type", None) == "multi_label_classification":
        labels = script.Column((rows, config.num_labels))
    elif kind.endswith(_LABEL_FOR_EACH_ROW):
        labels = script.Column((rows,), config.num_labels)
    elif kind.endswith("TokenClassification"):
        labels = script.Column((rows, length), config.num_labels)
    return {key: ids, "labels": labels}

"""Builds the model and the batch that MODEL stands for."""

import json
import pkgutil
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.cli.flags import Dtype
from stageplan.cluster.cluster import Cluster
from stageplan.errors import InputError
from stageplan.limits import MOST_CONFIG_FILE_BYTES, MOST_LAYERS, read_within

_FUNCTION = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*")
IN_THE_PLAN = ("mp_policy", "compile")
_OPTIONS = ("target", "loss_fn", "batch_dims", "rules", *IN_THE_PLAN)
_FUNCTION_INSTEAD = "Name package.module:function, where the function returns (model, inputs)."
_LABEL_FOR_EACH_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "TokenClassification")
_LABEL_FOR_EACH_ROW = ("ForSequenceClassification", "ForImageClassification")


@dataclass(frozen=True)
class Source:
    model: nn.Module
    inputs: Any
    code: str
    """Python that makes `model` and `batch` again."""
    arguments: Mapping[str, str]
    """What `parallelize` needs besides them and what the plan holds, as Python."""
    options: Mapping[str, Any] = field(default_factory=dict)


def is_function(name: str) -> bool:
    return bool(_FUNCTION.fullmatch(name))


def load(name: str, rows: int | None, length: int | None) -> Source:
    if re.search(r"\.py(:|$)", name):
        raise InputError(f"{name} names a Python file. Name its module and a function, as in {Path(name).stem}:build.")
    if not is_function(name):
        return _from_config(name, rows, length)
    if rows or length:
        raise InputError(f"{name} gives its own inputs, so leave out --batch and --seq-len.")
    return _from_function(name)


def policy_for(dtype: Dtype | None, cluster: Cluster) -> MixedPrecisionPolicy | None:
    dtype = dtype or (Dtype.float32 if cluster.name.startswith("cpu") else Dtype.bfloat16)
    return None if dtype == Dtype.float32 else MixedPrecisionPolicy(getattr(torch, dtype.value))


def _from_function(name: str) -> Source:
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
        raise InputError(f"{name} raised {type(error).__name__}: {error}{where}") from error
    if not isinstance(result, tuple) or len(result) not in (2, 3) or not isinstance(result[0], nn.Module):
        raise InputError(
            f"{name} must return (model, inputs) or (model, inputs, options), not {type(result).__name__}."
        )
    model, inputs, options = result[0], result[1], result[2] if len(result) == 3 else {}
    if not isinstance(options, Mapping) or not set(options) <= set(_OPTIONS):
        raise InputError(f"The options that {name} returns must be a dict with some of {', '.join(_OPTIONS)}.")
    module, _, called = name.partition(":")
    code = f"from {module} import {called}\n\nmodel, batch{', options' * bool(result[2:])} = {called}()"
    arguments = {key: f"options[{key!r}]" for key in options if key not in IN_THE_PLAN}
    return Source(model, inputs, code, arguments, options)


def _from_config(name: str, rows: int | None, length: int | None) -> Source:
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{name} needs transformers. Run: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    config, reading = _config(name)
    if (getattr(config, "num_hidden_layers", 0) or 0) > MOST_LAYERS:
        raise InputError(f"{name} has {config.num_hidden_layers:,} layers, over the limit of {MOST_LAYERS:,}.")
    kinds = [kind for kind in config.architectures or () if kind.endswith(_LABEL_FOR_EACH_TOKEN + _LABEL_FOR_EACH_ROW)]
    kind = next((getattr(transformers, kind) for kind in kinds if hasattr(transformers, kind)), None)
    kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise InputError(f"{name} is not a language model or a classifier. {_FUNCTION_INSTEAD}")
    with torch.device("meta"):
        model = kind(config)
    columns = _columns(model, rows, length)
    inputs = {key: torch.zeros(shape, dtype=dtype, device="meta") for key, (shape, dtype) in columns.items()}
    batch = "".join(f"    {key!r}: torch.zeros({shape}, dtype={dtype}),\n" for key, (shape, dtype) in columns.items())
    code = (
        f"import transformers\n\nconfig = {reading}\n"
        f'with torch.device("meta"):\n    model = transformers.{kind.__name__}(config)\n'
        f"batch = {{  # put your own data here\n{batch}}}"
    )
    path = Path(name).expanduser()
    has_weights = any(path.glob("*.safetensors")) if path.exists() else True
    return Source(model, inputs, code, {"weights": repr(name)} if has_weights else {})


def _config(name: str) -> tuple[Any, str]:
    """The config, and the Python that reads it. Code that comes with a model is never run."""
    import transformers

    path = Path(name).expanduser()
    try:
        if not path.exists() and path.suffix != ".json":
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            return config, f"transformers.AutoConfig.from_pretrained({name!r})"
        path = path / "config.json" if path.is_dir() else path
        fields = json.loads(read_within(path, MOST_CONFIG_FILE_BYTES))
        if not isinstance(fields, dict) or fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("its model_type is missing, or transformers does not know it")
        reading = f"transformers.AutoConfig.for_model(**json.loads(Path({str(path)!r}).read_bytes()))"
        return transformers.AutoConfig.for_model(**fields), reading
    except Exception as error:  # the hub's client and a config's own checks raise many kinds
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        advice = "" if path.exists() else "Check the name, and log in if the model is gated. "
        raise InputError(
            f"Cannot read the config of {name}. {advice}The cause: {cause}.\n"
            f"Code that comes with a model is never run. For a model of your own: {_FUNCTION_INSTEAD}"
        ) from error


def _columns(model: Any, rows: int | None, length: int | None) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of the main input and of the labels."""
    config, key = model.config, model.main_input_name
    if key not in ("input_ids", "pixel_values"):
        raise InputError(f"{type(model).__name__} takes {key}, whose shape no flag gives. {_FUNCTION_INSTEAD}")
    if rows is None or (length is None and key == "input_ids"):
        raise InputError("Give the size of a whole batch, such as --batch 512 --seq-len 8192.")
    if key == "pixel_values":
        if length:
            raise InputError(f"{type(model).__name__} takes images of its config's size, so leave out --seq-len.")
        side = getattr(config, "image_size", 224)
        image = (config.num_channels, *(side if isinstance(side, list | tuple) else (side, side)))
        return {key: ((rows, *image), torch.float32), "labels": ((rows,), torch.long)}
    assert length
    if getattr(config, "problem_type", None) == "multi_label_classification":
        return {key: ((rows, length), torch.long), "labels": ((rows, config.num_labels), torch.float32)}
    labels = (rows,) if type(model).__name__.endswith(_LABEL_FOR_EACH_ROW) else (rows, length)
    return {key: ((rows, length), torch.long), "labels": (labels, torch.long)}

"""Reads a Hugging Face config and builds its model, or says what is wrong with it."""

import dataclasses
import difflib
import itertools
import json
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from stageplan.cli import script
from stageplan.errors import InputError
from stageplan.integrations.pretrained import is_hub_name
from stageplan.integrations.tracing import has_soft_cap, is_flash
from stageplan.limits import MOST_CONFIG_FILE_BYTES, MOST_EXPERTS_OR_LABELS, MOST_LAYERS, MOST_MODULES, read_within

FUNCTION_INSTEAD = "Name package.module:function, where the function returns (model, inputs)."
_MAIN_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_COUNTS = {
    r"(\b|_)(layers?|blocks|depths?|stages|cycles|layers_per_stack)$": MOST_LAYERS,
    r"(\b|_)(experts|num_labels)$": MOST_EXPERTS_OR_LABELS,
}
"""By the endings that transformers' keys have for them."""


def read_config(name: str) -> tuple[Any, script.Code]:
    """The config, and the Python that reads it. Code that comes with a model is never run."""
    import transformers

    path = Path(name).expanduser()
    is_on_the_hub = not path.exists() and path.suffix != ".json" and is_hub_name(name)
    path = path / "config.json" if path.is_dir() else path
    if not is_on_the_hub and not path.exists():
        raise InputError(f"Cannot read the config of {name}: there is no file or folder {path}.")
    try:
        if is_on_the_hub:
            _check_counts(name, transformers.PreTrainedConfig.get_config_dict(name)[0])
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False), script.config_from(name)
        contents = read_within(path, MOST_CONFIG_FILE_BYTES)
        fields = json.loads(contents)
        if not isinstance(fields, dict) or fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("its model_type is missing, or transformers does not know it")
        _check_counts(name, fields)
        with tempfile.TemporaryDirectory() as folder:  # transformers takes only UTF-8 without a byte order mark
            Path(folder, "config.json").write_text(json.dumps(fields))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:  # the hub's client and a config's own checks raise many kinds
        advice = "There is no such folder. For the hub, check the name, and log in if the model is gated. "
        raise InputError(
            f"Cannot read the config of {name}. {advice if is_on_the_hub else ''}The cause: {_first_sentence(error)}.\n"
            f"Code that comes with a model is never run. For a model of your own: {FUNCTION_INSTEAD}"
        ) from error
    _check_keys(name, fields, type(config))
    is_plain = json.detect_encoding(contents) == "utf-8"
    return config, script.config_from(str(path)) if is_plain else script.config_from_a_copy(str(path))


def _check_counts(name: str, entry: object, path: str = "") -> None:
    """Before transformers sees them, since a config's constructor may already loop over its layers or labels."""
    if isinstance(entry, dict):
        for key, item in entry.items():
            _check_counts(name, item, f"{path}.{key}" if path else key)
    elif isinstance(entry, list):
        for item in entry:
            _check_counts(name, item, path)
    elif isinstance(entry, int | float):
        for pattern, most in _COUNTS.items():
            if entry > most and re.search(pattern, path):
                raise InputError(f"{name} has {path} = {entry:,}, over the limit of {most:,}. Check that number.")


def _check_keys(name: str, fields: Mapping[str, Any], kind: Any) -> None:
    """transformers keeps a key that it does not know, and takes its default for the one that was meant."""
    try:
        defaults, aliases = kind().to_dict(), kind.attribute_map
    except Exception:  # a config that is made of others may have no defaults
        return
    given = {aliases.get(key, key) for key in fields}
    unknown = [key for key, entry in fields.items() if type(entry) is int and aliases.get(key, key) not in defaults]
    main_sizes = [aliases.get(key, key) for key in _MAIN_SIZES]
    for key, default in defaults.items():
        if key in given or type(default) is not int or not unknown:
            continue
        if typed := difflib.get_close_matches(key, unknown, 1, cutoff=0.7 if key in main_sizes else 0.92):
            raise InputError(
                f"{name} has the key {typed[0]}, which {kind.__name__} does not read. Did you mean {key}? Without "
                f"that, it would be {default}."
            )
        if key in main_sizes:
            warnings.warn(f"{name} has no {key}, so that is {default}. It has {', '.join(unknown)}.", stacklevel=1)


def with_plain_attention(config: Any, reading: script.Code) -> script.Code:
    """A trace never calls FlashAttention, but transformers would not build the model without that package."""
    if not is_flash(config):
        return reading
    config._attn_implementation = plain = "eager" if has_soft_cap(config.get_text_config()) else None
    line = f"config._attn_implementation = {plain!r}  # stageplan runs attention with fused kernels itself"
    return dataclasses.replace(reading, body=f"{reading.body}\n{line}")


def build(name: str, kind: Any, config: Any) -> Any:
    """On the meta device."""
    attention = str(getattr(config, "_attn_implementation", None) or "sdpa")
    if attention not in ("sdpa", "eager"):
        raise InputError(
            f"{name} asks for {attention}, which cannot be planned for. Remove attn_implementation from it: torch's "
            "own attention has flash kernels too."
        )
    built = itertools.count(1)

    def count_module(*_: object) -> None:
        if next(built) > MOST_MODULES:
            raise OverflowError(f"it has over {MOST_MODULES:,} modules, which is the limit")

    try:
        with torch.device("meta"), register_module_module_registration_hook(count_module):
            return kind(config)
    except Exception as error:
        unknown = [key for key, entry in config.to_dict().items() if isinstance(entry, str) and (entry,) == error.args]
        cause = f"transformers knows no {unknown[0]} {error}" if unknown else _first_sentence(error)
        raise InputError(f"Cannot build {kind.__name__} from {name}: {cause}.") from error


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")

"""Reads a Hugging Face config and builds its model, or says what is wrong with it."""

import difflib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from stageplan.cli import script
from stageplan.errors import InputError
from stageplan.limits import MOST_CONFIG_FILE_BYTES, read_within
from stageplan.weights.files import is_hub_name

FUNCTION_INSTEAD = "Name package.module:function, where the function returns (model, inputs)."
_MAIN_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")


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
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            return config, script.Code(f"transformers.AutoConfig.from_pretrained({name!r})")
        fields = json.loads(read_within(path, MOST_CONFIG_FILE_BYTES))
        if not isinstance(fields, dict) or fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("its model_type is missing, or transformers does not know it")
        config = transformers.AutoConfig.for_model(**fields)
    except Exception as error:  # the hub's client and a config's own checks raise many kinds
        advice = "There is no such folder. For the hub, check the name, and log in if the model is gated. "
        raise InputError(
            f"Cannot read the config of {name}. {advice if is_on_the_hub else ''}The cause: {_first_sentence(error)}.\n"
            f"Code that comes with a model is never run. For a model of your own: {FUNCTION_INSTEAD}"
        ) from error
    _check_keys(name, fields, type(config))
    reading = f"transformers.AutoConfig.for_model(**json.loads(Path({str(path)!r}).read_bytes()))"
    return config, script.Code(reading, ["import json", "from pathlib import Path"])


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


def build(name: str, kind: Any, config: Any) -> Any:
    """On the meta device."""
    attention = str(getattr(config, "_attn_implementation", None) or "sdpa")
    if attention not in ("sdpa", "eager"):
        raise InputError(
            f"{name} asks for {attention}, which cannot be planned for. Remove attn_implementation from it: torch's "
            "own attention has flash kernels too."
        )
    try:
        with torch.device("meta"):
            return kind(config)
    except Exception as error:
        unknown = [key for key, entry in config.to_dict().items() if isinstance(entry, str) and (entry,) == error.args]
        cause = f"transformers knows no {unknown[0]} {error}" if unknown else _first_sentence(error)
        raise InputError(f"Cannot build {kind.__name__} from {name}: {cause}.") from error


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")

"""Exports a peft adapter as peft would save it."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import nn

from stageplan.errors import InputError
from stageplan.integrations.pretrained import is_of_diffusers
from stageplan.runtime.state.state_dict import Bundle, ModelState


def has_adapter(model: nn.Module) -> bool:
    """In peft's wrapper, or from the `add_adapter` of transformers or diffusers."""
    return any(getattr(model, sign, False) for sign in ("get_base_model", "_hf_peft_config_loaded"))


class Adapter:
    """Every rank makes one."""

    def __init__(self, state: ModelState) -> None:
        model: Any = state.model
        self._state, self._model = state, model
        self._prefix = "" if hasattr(model, "get_base_model") or is_of_diffusers(model) else "base_model.model."
        """What transformers adds to the keys of an adapter that has no wrapper of peft's."""
        self.resized = state.mesh.job.from_first_rank(self._resized_embeddings)
        names = dict.fromkeys(state.keys.values())
        own = {name for name in names if not model.peft_config.keys().isdisjoint(name.split("."))}
        self._trained_base = [name for name in names if name not in own and state.tensors[name].requires_grad]
        """peft loads these from an adapter's file, but would not save them."""
        needed = own.union(self._trained_base, self.resized)
        self.names = [name for name in names if name in needed]
        """The tensors that peft picks from."""

    def _resized_embeddings(self) -> list[str]:
        """An adapter is of no use without these, if the vocabulary is no longer that of its base's stored config."""
        model = self._model
        try:
            stored = type(model.config).from_pretrained(model.config.name_or_path, local_files_only=True)
        except (AttributeError, OSError, ValueError):  # the base was never stored
            return []
        if len({getattr(config.get_text_config(), "vocab_size", None) for config in (stored, model.config)}) == 1:
            return []
        layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        return [self._state.names[parameter] for layer in layers for parameter in layer.parameters()]

    def save(self, whole: Mapping[str, torch.Tensor], folder: Path, dtype: torch.dtype | None) -> None:
        """On one rank. `whole` has the values of `names`."""
        state, is_resized = self._state, bool(self.resized)
        if is_of_diffusers(self._model) and not hasattr(self._model, "get_base_model"):
            return self._save_for_diffusers(whole, folder, dtype)
        with state.holding(whole) as state_dict:  # peft runs a prompt encoder, to save what it gives
            self._model.save_pretrained(str(folder), state_dict=state_dict, save_embedding_layers=is_resized)
        base = {self._prefix + name: whole[name] for name in self._trained_base}
        if dtype or base:  # afterwards, to cover what peft computes
            for path in folder.rglob("*.safetensors"):
                saved = base | load(path.read_bytes())
                cast = {key: tensor.to(state.cast_dtype(key, tensor, dtype)) for key, tensor in saved.items()}
                save_file(cast, path, metadata={"format": "pt"})

    def _save_for_diffusers(self, whole: Mapping[str, torch.Tensor], folder: Path, dtype: torch.dtype | None) -> None:
        """The file of `save_lora_adapter`, which cannot be called, since it takes no state dict."""
        config = json.dumps(self._model.peft_config[self._active()].to_dict(), default=sorted)
        cast = {key: each.to(self._state.cast_dtype(key, each, dtype)) for key, each in self._as_saved(whole).items()}
        save_file(cast, folder / "pytorch_lora_weights.safetensors", {"format": "pt", "lora_adapter_metadata": config})

    def _active(self) -> str:
        active = self._model.active_adapters
        active = active() if callable(active) else active
        if len(active) != 1:
            raise InputError(f"The model has the active adapters {active}, and one is exported. Or stream merged=True.")
        return active[0]

    def _as_saved(self, whole: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        from peft import get_peft_model_state_dict

        state, is_resized = self._state, bool(self.resized)
        with state.holding(whole) as tensors, torch.no_grad():
            saved = get_peft_model_state_dict(self._model, tensors, self._active(), save_embedding_layers=is_resized)
        base = {name: whole.get(name, state.tensors[name]) for name in self._trained_base}
        return {self._prefix + key: tensor for key, tensor in (base | saved).items()}

    def bundles(self, dtype: torch.dtype | None) -> list[Bundle]:
        state, model, active = self._state, self._model, self._active()

        def as_it_is(key: str, name: str) -> dict[str, torch.Tensor]:
            return {key: state.on_every_rank(name, dtype)}

        def all_at_once() -> dict[str, torch.Tensor]:
            saved = self._as_saved({name: state.on_every_rank(name) for name in self.names})
            device = state.mesh.job.device
            return {key: each.to(device, state.cast_dtype(key, each, dtype), copy=True) for key, each in saved.items()}

        if not model.peft_config[active].is_prompt_learning:
            known, saved = {id(tensor): name for name, tensor in state.tensors.items()}, self._as_saved({})
            if all(id(tensor) in known for tensor in saved.values()):  # peft has only renamed them
                return [(key, functools.partial(as_it_is, key, known[id(tensor)])) for key, tensor in saved.items()]
        return [(active, all_at_once)]

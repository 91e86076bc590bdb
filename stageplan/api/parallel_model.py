"""`ParallelModel`: what `parallelize` returns."""

import contextlib
import functools
import gc
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from torch import nn

from stageplan.api.arguments import require
from stageplan.capture.batch import as_inputs
from stageplan.errors import InputError, StageplanError
from stageplan.runtime.feed import part_of
from stageplan.runtime.runtime import BatchCall, Runtime
from stageplan.runtime.state.gradient_norms import clip_by_norm
from stageplan.runtime.state.state_dict import Bundle
from stageplan.runtime.stats import Stats
from stageplan.torch_internals import own_tensors
from stageplan.weights import checkpoint
from stageplan.weights.background import BackgroundSaves
from stageplan.weights.export import stream
from stageplan.weights.export.folder import save_pretrained
from stageplan.weights.loaders import Loader, check_loader

PathLike = str | os.PathLike[str]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

OPEN_MODELS: "weakref.WeakSet[ParallelModel]" = weakref.WeakSet()
"""A new model is planned within the memory that these leave."""


class ParallelModel(nn.Module):
    """One rank's share of a model under a plan. Every rank makes each call."""

    _is_accelerate_prepared = True
    """So `accelerator.prepare` leaves it as it is."""

    def __init__(self, runtime: Runtime) -> None:
        self._open: Runtime | None = None
        super().__init__()
        OPEN_MODELS.add(self)
        self._open, self._modes_before_eval = runtime, dict[nn.Module, bool]()
        self._background = BackgroundSaves(runtime.mesh.job)
        self.plan = runtime.mesh.plan
        # A module that holds this one finds the parameters here.
        own_tensors(self)[0].update(self.named_parameters(), placeholder=runtime.parameters.placeholder)
        self.data_size = runtime.mesh.parts
        """Into how many equal parts a batch is cut, for `local=True`."""
        self.data_rank = runtime.mesh.part
        """Which of those parts this rank needs."""
        self.metrics: dict[str, torch.Tensor] = {}
        """`loss_fn`'s metrics for the whole batch, from the last `step` or `evaluate`."""

    @property
    def _runtime(self) -> Runtime:
        if self._open is None:
            raise StageplanError("This ParallelModel has been closed. Make another with parallelize.")
        return self._open

    @property
    def stats(self) -> Stats:
        """`step_seconds`, `tokens_per_second`, `mfu` and `peak_memory_bytes`, over the last few steps."""
        return self._runtime.clock.stats()

    def train(self, mode: bool = True) -> "ParallelModel":
        """Set the mode of the model that was parallelized."""
        if self._open is not None:
            if self.training and not mode:
                self._modes_before_eval = {module: module.training for module in self._open.state.model.modules()}
            self._open.state.model.train(mode)
        return self

    @property
    def training(self) -> bool:
        return self._open is not None and self._open.state.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        """After a validation, Lightning puts back each module's flag. This one stands for those of the model's."""
        if self._open is not None and mode != self.training:
            self.train(mode)
            for module, was_training in self._modes_before_eval.items() if mode else ():
                module.training = was_training

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output for this rank's own rows. As under DDP, backward adds the mean of the ranks' gradients."""
        return self._runtime.call_model("", as_inputs(args, kwargs))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """What the model's own `generate` gives in eval mode, for this rank's own prompts and options."""
        return self._runtime.generate(args, kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around steps or backwards that another follows before the gradients are used. That one sums for them all."""
        parameters = self._runtime.parameters
        before, parameters.defers_sums = parameters.defers_sums, True
        try:
            yield
        finally:
            parameters.defers_sums = before

    def step(
        self, inputs: Any, target: Any = None, scale: float | torch.Tensor = 1.0, *, local: bool = False
    ) -> torch.Tensor:
        """Add the whole batch's gradients to `.grad`, as `(scale * loss).backward()` would, and return the loss.

        The model runs in the modes that it has. With `local`, the batch holds only this rank's `rows`.
        """
        loss, self.metrics = self._runtime.run(BatchCall("train", inputs, target, local, scale))
        return loss

    def evaluate(self, inputs: Any, target: Any = None, *, local: bool = False) -> torch.Tensor:
        """The whole batch's loss in eval mode, with no gradients."""
        loss, self.metrics = self._runtime.run(BatchCall("evaluate", inputs, target, local))
        return loss

    def predict(
        self, inputs: Any, target: Any = None, *, fn: Callable[[Any, Any], Any] | None = None, local: bool = False
    ) -> Any:
        """The model's output for the whole batch in eval mode, on every rank.

        `fn(output, target)` is captured like a loss, and runs where the output is. Only what it returns is gathered.
        With `local`, each rank passes and gets its own rows.
        """
        return self._runtime.run(BatchCall("predict", inputs, target, local, fn=fn))

    def rows(self, batch_size: int) -> range:
        """This rank's part of a batch."""
        return part_of(batch_size, self.data_size, self.data_rank)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's shards, as DTensors with the whole shape, under the model's own names."""
        for name, held in self._runtime.parameters.held.items():
            yield f"{prefix}.{name}" if prefix else name, cast(nn.Parameter, held.parameter)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """The same without names. A rank that trains nothing also gives a placeholder, which an optimizer needs."""
        yield from super().parameters()
        if (placeholder := self._runtime.parameters.placeholder) is not None:
            yield placeholder

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's own, which every rank has whole."""
        return self._runtime.state.model.named_buffers(prefix, recurse, remove_duplicate)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the gradients by their norm over the whole model, and return that norm."""

        def check() -> str:
            is_on_device = isinstance(max_norm, torch.Tensor) and not max_norm.is_cpu  # reading it would stall
            limit, kind = 0.0 if is_on_device else _number("max_norm", max_norm), _number("norm_type", norm_type)
            if not kind > 0:
                raise InputError(f"norm_type must be positive, or inf, not {norm_type!r}.")
            if not limit >= 0:
                raise InputError(f"max_norm must not be negative, and is {max_norm!r}. To clip nothing, pass inf.")
            return f"{limit}, {kind}"

        with self._runtime.call("clip_grad_norm_", check):
            limit = max_norm if isinstance(max_norm, torch.Tensor) else float(max_norm)
            return clip_by_norm(self._runtime.state, limit, float(norm_type))

    def full_state_dict(self) -> dict[str, Any]:
        """On rank 0 the model's `state_dict()`, whole and on the CPU. Elsewhere `{}`."""
        with self._runtime.call("full_state_dict", saves=True):
            return self._runtime.state.full_state_dict()

    def save_checkpoint(
        self,
        folder: PathLike,
        optimizer: Optimizers = None,
        extra: Any = None,
        loader: Loader | None = None,
        wait: bool = True,
        *,
        frozen: bool = True,
    ) -> Future[None] | None:
        """Save the shards, the optimizers' state, the random state and `extra`, a dict of plain values and tensors.

        `extra` may also hold dicts from parameters' names to shards like theirs, which come back under any plan.
        The state of `loader` is kept for each `data_rank`. An earlier checkpoint in the folder stays whole until this
        one is. With `wait=False`, this returns a future once the state is copied, and a thread writes it. With
        `frozen=False`, frozen parameters are left out, and a load leaves them as they are.
        """

        def check() -> str:
            require("wait", wait, bool)
            require("frozen", frozen, bool)
            return f"{_check_checkpoint(folder, optimizer, loader)}, wait={wait}, frozen={frozen}"

        runtime, job = self._runtime, self._runtime.mesh.job
        with runtime.call("save_checkpoint", check, saves=True):
            self._background.settle("save_checkpoint")
            path = Path(folder).expanduser()
            taken = checkpoint.snapshot(runtime.state, _listed(optimizer), extra, loader, frozen)
            if wait:
                checkpoint.write(taken, path, job)
                return None
            job.together(taken.move_to_host)
            return self._background.start(functools.partial(checkpoint.write, taken, path.absolute()))

    def load_checkpoint(self, folder: PathLike, optimizer: Optimizers = None, loader: Loader | None = None) -> Any:
        """Load a checkpoint that was saved under any plan, and return its `extra`."""
        runtime = self._runtime
        with runtime.call("load_checkpoint", lambda: _check_checkpoint(folder, optimizer, loader)):
            self._background.settle("load_checkpoint")
            path = Path(folder).expanduser()
            return checkpoint.load(runtime.state, path, _listed(optimizer), loader)

    def save_pretrained(
        self, folder: PathLike, *, shard_bytes: int = 2 * 10**9, dtype: torch.dtype | None = None
    ) -> None:
        """Write safetensors files of up to `shard_bytes`, and any config. For a peft model, write the adapter.

        Floating-point tensors are cast to `dtype`, but for those that transformers keeps in float32.
        """

        def check() -> str:
            require("folder", folder, str | os.PathLike)
            require("shard_bytes", shard_bytes, int | float)
            return f"{_check_dtype(dtype)}, shard_bytes={shard_bytes}"  # each rank cuts the stream into files

        with self._runtime.call("save_pretrained", check, saves=True):
            self._runtime.state.check_can_export()
            save_pretrained(self._runtime.state, Path(folder).expanduser(), shard_bytes, dtype)

    def stream_weights(
        self, dtype: torch.dtype | None = None, merged: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """On every rank, each tensor that `save_pretrained` would write, with its name: whole, and one at a time.

        With `merged`, a LoRA model gives its base's weights, with the adapter added in.
        """

        def check() -> str:
            require("merged", merged, bool)
            return f"{_check_dtype(dtype)}, merged={merged}"

        def made(bundle: Bundle) -> stream.Tensors:
            """A call of its own, so that the ranks are in step whenever the user's code runs."""
            key, make = bundle
            with self._runtime.call("stream_weights", lambda: f"at {key}", saves=True):
                return make()

        with self._runtime.call("stream_weights", check, saves=True):
            self._runtime.state.check_can_export()
            bundles = stream.bundles(self._runtime.state, dtype, merged)
        return stream.one_by_one(map(made, bundles))

    def close(self) -> None:
        """Free the process groups, the thread and the memory that this has made. The default group stays.

        It first waits for a save that is running.
        """
        if self._open:
            self._background.wait()
            self._runtime.close()
            self._open, self.metrics = None, {}
            own_tensors(self)[0].clear()
            OPEN_MODELS.discard(self)
            gc.collect()  # FSDP's modules refer to each other
            self._background.close()

    def state_dict(self, *args: object, **kwargs: object) -> NoReturn:
        raise StageplanError(
            "A rank holds only its own shards. Use full_state_dict(), save_checkpoint() or save_pretrained()."
        )

    def load_state_dict(self, *args: object, **kwargs: object) -> NoReturn:
        raise StageplanError("Use load_checkpoint(), or give parallelize a model with its weights, or weights=.")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "ParallelModel":
        """`to`, `cuda`, `half` and their like come here, also those of a module that holds this one."""
        device, dtypes = self._runtime.mesh.job.device, {each.dtype for each in self._runtime.state.tensors.values()}
        if any(fn(probe) is not probe for probe in (torch.empty(0, dtype=dtype, device=device) for dtype in dtypes)):
            raise StageplanError(
                "A ParallelModel is already on its rank's device, and its dtypes are part of the plan. "
                "Use parallelize(..., mp_policy=...) to choose the precision."
            )
        return self

    def extra_repr(self) -> str:
        return repr(self.plan)


def _number(name: str, argument: Any) -> float:
    try:
        return float(argument)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a number, not {argument!r}.") from None


def _check_checkpoint(folder: object, optimizer: Optimizers, loader: object) -> str:
    require("folder", folder, str | os.PathLike)
    check_loader(loader)
    return f"with {len(_listed(optimizer))} optimizers{'' if loader is None else ' and a loader'}"


def _check_dtype(dtype: object) -> str:
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise InputError(f"dtype must be torch.bfloat16, float16, float32, float64 or None, not {dtype!r}.")
    return f"dtype={dtype}"


def _listed(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    return list(optimizer) if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]

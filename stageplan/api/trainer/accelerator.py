"""A planned trainer's `Accelerator`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from stageplan.api.parallel_model import ParallelModel
from stageplan.api.trainer.loader import WholeBatches
from stageplan.errors import CaptureError, InputError
from stageplan.runtime.distributed.hosts import Hosts


class PlannedAccelerator(Accelerator):
    """It acts as under DDP, with the plan in DDP's place."""

    def __init__(self, hosts: Hosts, leaves_alone: Callable[[nn.Module], bool], **settings: Any) -> None:
        """`leaves_alone` is asked of each model that is to be prepared."""
        super().__init__(**settings)
        self.hosts, self._leaves_alone = hosts, leaves_alone
        self.parallel: ParallelModel | None = None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        return model if self._leaves_alone(model) else super().prepare_model(model, device_placement, evaluation_mode)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if isinstance(model, ParallelModel):
            return model._runtime.state.model
        return super().unwrap_model(model, *args, **kwargs)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        vars(prepared).setdefault("unprepared", data_loader)
        return prepared

    def whole_batches(self, loader: Any) -> WholeBatches:
        """A loader that was not prepared gives each rank its own rows, as under DDP."""
        if isinstance(loader, WholeBatches):
            return loader
        if not isinstance(loader, DataLoader):
            raise InputError(f"The trainer's loader must be a torch DataLoader, and is a {type(loader).__name__}.")
        if "unprepared" in vars(loader):
            return self._joined(vars(loader)["unprepared"])
        return WholeBatches(loader, loader.batch_sampler, self.hosts, 1, is_own=True)

    def own_batches(self, loader: Any) -> Any:
        """The inverse."""
        if not isinstance(loader, WholeBatches):
            return loader
        return loader.source if loader.is_own else self.prepare_data_loader(loader.source)

    def _joined(self, data_loader: DataLoader[Any]) -> WholeBatches:
        order: Any = data_loader.batch_sampler
        if self.use_seedable_sampler and type(order) is BatchSampler and isinstance(order.sampler, RandomSampler):
            given = {name: getattr(order.sampler, name) for name in ("replacement", "num_samples", "generator")}
            seeded = SeedableRandomSampler(
                order.sampler.data_source, data_seed=self.dataloader_config.data_seed, **given
            )
            order = BatchSampler(seeded, order.batch_size, order.drop_last)
        batches = WholeBatches(data_loader, order, self.hosts, 1 if self.split_batches else self.hosts.ranks)
        batches.counts_last_rows = self.dispatch_batches is not False
        return batches

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return self._planned.no_sync()

    def clip_grad_norm_(self, parameters: object, max_norm: float, norm_type: float = 2) -> Any:
        self.unscale_gradients()
        return self._planned.clip_grad_norm_(max_norm, norm_type)

    @property
    def _planned(self) -> ParallelModel:
        assert self.parallel is not None
        return self.parallel


class WholeBatchAccelerator(PlannedAccelerator):
    """For a captured loss. Every rank has the whole batch's values, so it acts as one process's does."""

    @property
    def num_processes(self) -> int:
        return 1

    @Accelerator.sync_gradients.getter
    def sync_gradients(self) -> bool:
        if torch.compiler.is_exporting():
            raise CaptureError("It reads accelerator.sync_gradients, which a graph would freeze. Use a callback.")
        return self.gradient_state.sync_gradients

    def prepare_model(self, model: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        """The trainer's own model is planned. Any other, such as a teacher, runs inside its captured loss."""
        return model if self._leaves_alone(model) else model.to(self.device)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: object, **kwargs: object) -> WholeBatches:
        return self._joined(data_loader)

    def gather(self, tensor: Any) -> Any:
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The stock method cuts what has been repeated for a full batch to the rows of the last."""
        is_tensor = isinstance(input_data, torch.Tensor) and input_data.ndim
        return super().gather_for_metrics(input_data) if is_tensor else input_data

    def pad_across_processes(self, tensor: Any, *args: object, **kwargs: object) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor


def unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Without accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)

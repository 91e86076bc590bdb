"""`Planner`: capture a model once, then search for plans on any cluster."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.api.arguments import calling_of, require
from stageplan.api.example import Example
from stageplan.capture.batch import BatchDims
from stageplan.capture.task import Task
from stageplan.cluster.cluster import Cluster
from stageplan.integrations.optimizers import kind_of
from stageplan.integrations.quantised import Quantisation
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.sharding.custom import Rule


class Planner:
    """Plans for any cluster on any machine. It needs no process group, no GPU and no weights.

    It leaves the model as it is. The arguments are those of `parallelize`.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        target: Any = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        batch_dims: BatchDims | None = None,
        mp_policy: MixedPrecisionPolicy | None = None,
        compile: bool | None = None,
        rules: Sequence[Rule] = (),
        exact_loss: bool = True,
        master_weights: bool = True,
        called: bool = False,
        optimizer: str | type[torch.optim.Optimizer] = "adamw",
        quantize: str | None = None,
    ) -> None:
        require("model", model, nn.Module)
        calling, kind = calling_of(called), kind_of(optimizer)
        task = Task(model, loss_fn, mp_policy, rules, exact_loss, master_weights, called=calling, optimizer=kind)
        with (quantisation := Quantisation(model, quantize)).swapped():
            self._example = Example.of(task, inputs, target, batch_dims, torch.device("cpu"), compile, quantisation)

    def search(
        self,
        cluster: Cluster,
        layout: Layout | None = None,
        cache: str | os.PathLike[str] | None = None,
        time_limit: float | None = None,
    ) -> Plan:
        """The fastest plan within `layout` that fits in memory.

        `cache` is a folder of earlier plans. After `time_limit` seconds the search returns the best plan so far, as
        soon as it has one, with `proven_best` false.
        """
        return self._example.search(cluster, layout, cache, time_limit)

    def shortlist(self, cluster: Cluster, layout: Layout | None = None, count: int = 4) -> list[Plan]:
        """`search`'s plan, and then those that are likeliest to beat it where the cost model errs.

        There are fewer than `count` if no more fit the layout and the memory.
        """
        return self._example.shortlist(cluster, layout, count)

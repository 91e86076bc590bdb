"""What the search returns, and its JSON file.

A plan's lasting part names modules and parameters: its stages, their meshes and blocks, and each parameter's
placement. That serves every graph of the model. Its shardings hold for the one graph whose fingerprint it records.
"""

import contextlib
import json
import math
import os
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError, model_validator

from stageplan.cluster.cluster import Cluster, Record
from stageplan.errors import InputError, LayoutError, name_fields
from stageplan.files import write_text
from stageplan.limits import MOST_PLAN_FILE_BYTES, read_within
from stageplan.plan.layout import Layout, one_or_each
from stageplan.plan.migration import migrate
from stageplan.plan.optimizers import OPTIMIZERS
from stageplan.plan.schedule import Schedule
from stageplan.plan.stage import Stage
from stageplan.plan.table import Table

FORMAT_VERSION = 12

_Dtype = Literal["float16", "bfloat16", "float32", "float64"] | None


class Alternative(Record):
    """A candidate that lost, with its figures or the reason that it has none."""

    layout: Layout
    step_seconds: float | None = None
    peak_memory_bytes: int | None = None
    reason: str


class Trial(Record):
    """A plan that was timed on the running job."""

    layout: Layout
    step_seconds: float
    """As predicted."""
    measured_seconds: float | None
    """None if it ran out of memory."""


class Workload(Record):
    """What one step gets done."""

    flops: Annotated[float, Field(ge=0)]
    is_16_bit: bool
    """Whether most matrix products are."""
    length: PositiveInt | None
    """Of a row, in tokens."""

    def mfu(self, cluster: Cluster, step_seconds: float) -> float:
        device = cluster.device
        tflops = (device.peak_tflops_16_bit or device.tflops_16_bit) if self.is_16_bit else device.tflops_32_bit
        return self.flops / step_seconds / (cluster.devices * tflops * 1e12)


class EagerRegion(Record):
    """A call that cannot be traced, and runs as the user wrote it."""

    name: str
    """The module's path, or the function's name. The model itself goes by its class."""
    reason: str
    share: float
    """Of all devices' time in a step."""
    traced_child: str | None
    """The path of the module that it calls last, if that is traced, and so is no part of the region."""
    on_whole_batch: bool
    """Whether it needs all rows together, so that ranks repeat each other's work."""


class Precision(Record):
    """A `MixedPrecisionPolicy`, with dtypes by name."""

    param_dtype: _Dtype
    reduce_dtype: _Dtype
    output_dtype: _Dtype
    cast_forward_inputs: bool


class Generation(Record):
    """The weights that `generate` gathers on each device."""

    whole_bytes: int
    least_bytes: int
    """If it gathers one layer at a time."""


class Subject(Record):
    """What a plan was made for."""

    model: str
    parameter_shapes: dict[str, list[int]]
    frozen: list[str]
    quantised: dict[str, PositiveInt] = Field(default_factory=dict)
    """How many weights each packed parameter stands for."""
    input_shapes: dict[str, list[int]]
    batch_dims: dict[str, int | None]
    batch_rows: PositiveInt
    precision: Precision | None
    compile: bool = False
    exact_loss: bool
    averages_inside: bool = False
    """True before format 6: where rows interact inside the model, the pieces' results are averaged, with a warning."""
    master_weights: bool
    optimizer: Annotated[str, Field(pattern=f"^({'|'.join(OPTIMIZERS)})$")] = "adamw"
    called: bool = False
    generation: Generation | None = None
    """If the plan leaves room for it."""
    graph_fingerprint: str


class Plan(Record):
    """How a model trains on a cluster. Its times and bytes are predictions, and include the update."""

    layout: Layout
    step_seconds: Annotated[float, Field(gt=0)]
    slow_network_step_seconds: Annotated[float, Field(gt=0)] | None = None
    """Where the network is only assumed: the same on one that is three times slower."""
    compiled_step_seconds: Annotated[float, Field(gt=0)] | None = None
    """For GPUs, without `compile`: the same with it."""
    proven_best: bool
    """False if a time limit ended the outer search. It is true even where an ILP stopped at its limit on nodes."""
    cluster: Cluster
    is_for_preset: bool = False
    """Whether the cluster was a preset as it then stood. The plan also goes with that preset once it is retuned."""
    subject: Subject
    stages: Annotated[list[Stage], Field(min_length=1)]
    alternatives: list[Alternative]
    work: Workload
    trials: list[Trial] = Field(default_factory=list)
    eager: list[EagerRegion] = Field(default_factory=list)
    table: Table | None = None
    """Of a custom schedule."""

    @property
    def schedule(self) -> Schedule:
        return self.layout.timetable(self.table)

    @property
    def model_flops(self) -> float | None:
        """The arithmetic of one step, without recomputation, and with causal attention halved. None if unknown."""
        return self.work.flops or None

    @property
    def mfu(self) -> float | None:
        """The predicted share of the devices' peak rate that `model_flops` takes."""
        return self.work.mfu(self.cluster, self.step_seconds) or None

    @property
    def peak_memory_bytes(self) -> int:
        return max(stage.peak_memory_bytes for stage in self.stages)

    @property
    def host_bytes(self) -> int:
        """The most that a node's devices offload together."""
        return max(stage.host_bytes for stage in self.stages) * self.cluster.devices_per_node

    @property
    def microbatches(self) -> int:
        return self.layout.microbatches or 1

    @property
    def divided(self) -> list[str]:
        """The parameters whose experts are divided among ranks."""
        return [name for stage in self.stages for name in stage.divided]

    @property
    def variants(self) -> list[str]:
        """The kernels that its regions take, other than the plain ones."""
        names = (name for stage in self.stages for sharding in stage.shardings for name in sharding.strategies)
        return list(filter(None, dict.fromkeys(name.partition(", ")[2] for name in names)))

    @property
    def first_pass_seconds(self) -> float:
        """What the extra forward pass of a call, or of a loss whose rows interact, takes on the average device."""
        return sum(stage.time.first_pass for stage in self.stages) / self.schedule.submeshes

    @property
    def idle_share(self) -> float:
        """The share of the devices' time in which they wait for another stage."""
        busy_seconds = sum(stage.time.total for stage in self.stages) / self.schedule.submeshes
        return max(1 - busy_seconds / self.step_seconds, 0)

    def has_room_to_generate(self, gathered_bytes: int) -> bool:
        """Between steps. As much again is left for the keys and values that decoding keeps."""
        held = (stage.memory.parameters + stage.memory.gradients + stage.memory.optimizer for stage in self.stages)
        return 2 * gathered_bytes <= self.cluster.usable_memory_bytes - max(held)

    def microbatch_rows(self, batch_rows: int) -> int:
        return microbatch_rows(batch_rows, self.microbatches, [stage.dp for stage in self.stages])

    @model_validator(mode="after")
    def _check_consistency(self) -> "Plan":
        layout = self.layout
        if None in (layout.pp, layout.microbatches, layout.schedule, layout.chunks, layout.zero):
            raise ValueError("layout must state pp, microbatches, schedule, chunks and zero")
        schedule = self.schedule
        firsts = self.stages[: schedule.submeshes]
        if (
            len(self.stages) != schedule.stages
            or layout.dp != one_or_each([stage.dp for stage in firsts])
            or layout.tp != one_or_each([stage.tp for stage in firsts])
            or any((stage.cp, stage.ep) != (layout.cp, layout.ep) for stage in self.stages)
        ):
            raise ValueError(
                "layout.pp, chunks, dp, cp, ep and tp must be those of the stages; to change them, search again"
            )
        if objection := schedule.objection():
            raise ValueError(f"layout.schedule and layout.microbatches do not go together: {objection}")
        shapes, width = self.subject.parameter_shapes, self.cluster.devices // schedule.submeshes
        for at, stage in enumerate(self.stages):
            submesh = schedule.submesh_of(at)
            ranks = list(range(submesh * width, (submesh + 1) * width))
            is_share = stage.dp * stage.cp * stage.tp * schedule.submeshes == self.cluster.devices
            if stage.ranks != ranks or stage.tp != firsts[submesh].tp or not is_share:
                raise ValueError(f"stages.{at}: ranks, dp and tp must be an equal share of the cluster's devices")
            if stage.dp * stage.cp % (layout.shard_group or 1):
                raise ValueError(f"layout.shard_group must divide stages.{at}.dp × cp")
            if any(block.sharding >= len(stage.shardings) for block in stage.blocks):
                raise ValueError(f"stages.{at}.blocks names a sharding that the stage lacks")
            for name, dim in stage.parameters.items():
                if name not in shapes or (dim or -1) >= len(shapes[name]):
                    raise ValueError(
                        f"stages.{at}.parameters.{name} is not in subject.parameter_shapes with that dimension"
                    )
            stacks = [shapes[name] if name in stage.parameters else [] for name in stage.divided]
            if width % stage.ep or any(not shape or shape[0] % stage.ep for shape in stacks):
                raise ValueError(
                    f"stages.{at}.ep must divide the stage's ranks, and the experts of all that it divides"
                )
        if missing := set(shapes).difference(*(stage.parameters for stage in self.stages)):
            raise ValueError(f"no stage holds the parameter {min(missing)}")
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A reader sees the old file or the new one, never a part."""
        text = json.dumps({"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}, indent=1)
        write_text(path, text + "\n", "the plan file")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            fields: Any = json.loads(read_within(path, MOST_PLAN_FILE_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read the plan file {path}: {error.strerror or error}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"The plan file {path} is cut short, or is not JSON: {error}. Copy it again.") from error
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if type(version) is not int or version < 1:
            raise InputError(f"{path} is not a plan file: it has no valid format_version.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"The plan file {path} has format_version {version}, which is newer than this release of stageplan "
                f"reads ({FORMAT_VERSION}). Upgrade stageplan."
            )
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # validation names the fault
            migrate(fields, version)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"Cannot use the plan file {path}: {name_fields(error)}") from error
        except LayoutError as error:
            raise InputError(f"Cannot use the plan file {path}: {error}") from error

    def to_html(self) -> str:
        """The report: one page that needs no network."""
        from stageplan.report.page import render  # the report imports this module

        return render(self)

    def _repr_html_(self) -> str:
        from stageplan.report.page import render

        return render(self, "plan.html")

    def __str__(self) -> str:
        from stageplan.report.text import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.subject.model} on {self.cluster.devices} × {self.cluster.name}: {self.layout}>"


def microbatch_rows(batch_rows: int, microbatches: int, dps: list[int]) -> int:
    """The rows of a microbatch, rounded up so that every stage's data axis divides them."""
    unit = math.lcm(*dps)
    return math.ceil(batch_rows / (microbatches * unit)) * unit

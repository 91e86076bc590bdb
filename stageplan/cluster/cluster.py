"""A cluster: equal nodes of equal devices, and the links inside and between nodes."""

import math
import os
import re
import warnings
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
import tomli_w
import torch
import torch.distributed as dist
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stageplan.errors import InputError, name_fields

GIB = 2**30
MOST_DEVICES = 2**20

_Positive = Annotated[float, Field(gt=0)]
_Duration = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(gt=0, le=MOST_DEVICES)]
_PRESETS = resources.files("stageplan.cluster") / "presets"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Device(_Record):
    memory_gib: _Positive
    usable_share: Annotated[float, Field(gt=0, le=1)]
    """The share of memory that tensors may fill. The rest is for the driver, NCCL and fragmentation."""
    tflops_16_bit: _Positive
    tflops_32_bit: _Positive
    memory_gbytes_per_second: _Positive
    launch_microseconds: _Duration
    overlap: Annotated[float, Field(ge=0, le=1)]
    """The share of FSDP's traffic that computation hides, while there is computation to hide it."""
    attention_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the matrix rate that fused attention reaches."""
    multiprocessors: Annotated[int, Field(ge=0)] = 0
    """Of a GPU. They make small matrix products slow. With 0, the shape does not count."""
    host_microseconds: _Duration = 0.0
    """Python's time to gather, reduce or update one parameter. It is 0 for a GPU, which computes meanwhile."""


class Link(_Record):
    """One kind of transfer, as measured on some number of ranks."""

    ranks: _Count
    gbytes_per_second: _Positive
    latency_microseconds: _Duration


class IntraNode(_Record):
    gbytes_per_second: _Positive
    """Bus bandwidth per device, as nccl-tests reports it."""
    latency_microseconds: _Duration
    """Between two ranks."""
    measured: dict[Literal["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send"], list[Link]] = {}
    """Where there are such figures, they replace the two above."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def link(self, kind: Any, ranks: int) -> Link:
        """The narrowest measurement that is wide enough, or else the widest."""
        if links := sorted(self.measured.get(kind, ()), key=lambda link: link.ranks):
            return next((link for link in links if link.ranks >= ranks), links[-1])
        latency = self.latency_microseconds * math.log2(max(ranks, 2))
        return Link(ranks=ranks, gbytes_per_second=self.gbytes_per_second, latency_microseconds=latency)


class InterNode(_Record):
    gbit_per_node: _Positive
    latency_microseconds: _Duration


class Cluster(_Record):
    """Ranks are numbered node by node, as torchrun numbers them."""

    name: str
    nodes: _Count
    devices_per_node: _Count
    device: Device
    intra_node: IntraNode
    inter_node: InterNode

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def usable_memory_bytes(self) -> int:
        return math.floor(self.device.memory_gib * GIB * self.device.usable_share)

    @classmethod
    def preset(
        cls,
        name: str,
        nodes: int = 1,
        devices_per_node: int = 8,
        memory_gib: float | None = None,
        inter_node_gbit: float | None = None,
    ) -> "Cluster":
        """A cluster of known hardware. `inter_node_gbit` is the network rate of one node."""
        known = sorted(file.name.removesuffix(".toml") for file in _PRESETS.iterdir())
        if (key := str(name).strip().lower()) not in known:
            raise InputError(f"There is no cluster preset {name!r}. Choose one of: {', '.join(known)}.")
        fields = tomli.loads((_PRESETS / f"{key}.toml").read_text("utf-8"))
        fields |= {"nodes": nodes, "devices_per_node": devices_per_node}
        if memory_gib is not None:
            fields["device"]["memory_gib"] = memory_gib
        if inter_node_gbit is not None:
            fields["inter_node"]["gbit_per_node"] = inter_node_gbit
        return cls._checked(fields, f"the preset {key}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Cluster":
        """Read a TOML file with the fields of a preset."""
        try:
            fields = tomli.loads(Path(path).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the cluster file {path}: {error}") from error
        return cls._checked(fields, f"the cluster file {path}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file that `load` reads."""
        try:
            Path(path).write_text(tomli_w.dumps(self.model_dump(exclude_defaults=True)), "utf-8")
        except OSError as error:
            raise InputError(f"Cannot write the cluster file {path}: {error.strerror}") from error

    @classmethod
    def detect(cls) -> "Cluster":
        """The running job: its ranks, and this rank's device. It does not communicate."""
        cluster, assumption = detected()
        if assumption:
            warnings.warn(f"{assumption} To plan with true figures, use Cluster.calibrate().", stacklevel=2)
        return cluster

    @classmethod
    def calibrate(cls) -> "Cluster":
        """The running job, with its devices and links measured. Every rank calls this. It takes under a minute."""
        from stageplan.calibration import calibrate  # it needs the runtime, which imports this module

        return calibrate()

    @classmethod
    def _checked(cls, fields: dict[str, Any], source: str) -> "Cluster":
        try:
            cluster = cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"Cannot use {source}: {name_fields(error)}") from error
        if cluster.devices > MOST_DEVICES:
            raise InputError(f"Cannot use {source}: nodes × devices_per_node is over the limit of {MOST_DEVICES:,}.")
        return cluster


def uses_gpus() -> bool:
    """Whether this job computes on GPUs. A process group that the user made with gloo alone means that it does not."""
    return torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")


def own_gpu() -> int:
    """The GPU that the user chose, or the only one that this rank sees, or the local rank's."""
    count, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count == 1 or (torch.cuda.is_initialized() and torch.cuda.current_device() > 0):
        return torch.cuda.current_device()
    if local_rank >= count:
        raise InputError(f"Local rank {local_rank} has no GPU: this node shows {count}. Start one rank for each.")
    return local_rank


def detected() -> tuple[Cluster, str | None]:
    """The running job as a preset, and what had to be assumed about its GPU."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    per_node = math.gcd(ranks, local_ranks)
    if not uses_gpus():
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Cluster.preset("cpu", ranks // per_node, per_node, memory_bytes / GIB / min(ranks, local_ranks)), None
    gpu = torch.cuda.get_device_properties(own_gpu())
    preset, assumption = preset_for(gpu.name, gpu.total_memory / GIB)
    cluster = Cluster.preset(preset, ranks // per_node, per_node, gpu.total_memory / GIB)
    return cluster.model_copy(update={"name": gpu.name}) if assumption else cluster, assumption


def preset_for(gpu_name: str, memory_gib: float) -> tuple[str, str | None]:
    a100 = "a100-80gb" if memory_gib > 60 else "a100-40gb"
    presets = {"A100": a100, "H100": "h100-sxm", "H200": "h200", "B200": "b200", "L40S": "l40s"}
    words = re.findall(r"[A-Z0-9]+", gpu_name.upper())
    preset = next((presets[word] for word in words if word in presets), None)
    if preset and {"PCIE", "NVL", "MIG"}.isdisjoint(words):
        return preset, None
    speeds = f"the {preset} preset, which has NVLink between all devices" if preset else "an L40S over PCIe"
    assumption = (
        f"There is no preset for the GPU {gpu_name!r}. Assuming its own {memory_gib:.0f} GiB, and the speeds of"
    )
    return preset or "l40s", f"{assumption} {speeds}."

"""A cluster: equal nodes of equal devices, and the links inside and between nodes."""

import math
import os
import warnings
from importlib import resources
from typing import Annotated, Any, Literal

import tomli
import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from stageplan.errors import InputError, name_fields
from stageplan.files import write_text
from stageplan.limits import MOST_CLUSTER_FILE_BYTES, MOST_DEVICES, read_within

GIB = 2**30
CALIBRATED = ", calibrated"
_USABLE_ON_A_HOST = 0.9  # the rest is for the system, the ranks' processes and their data
NETWORK_SHORTFALL = 3
"""How many times slower than assumed a network may well be."""

_Positive = Annotated[float, Field(gt=0)]
_Duration = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(gt=0, le=MOST_DEVICES)]
Transfer = Literal["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send"]
Part = Literal["inter_node", "domain", "intra_node", "device"]
PARTS: dict[Part, str] = {
    "inter_node": "the network",
    "domain": "the links within a domain",
    "intra_node": "the links within a node",
    "device": "the devices",
}
"""The fields of a cluster that can be measured, those that are most often wrong first."""
_PRESETS = resources.files("stageplan.cluster") / "presets"


class Record(BaseModel):
    """A part of a cluster file or a plan file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Device(Record):
    kind: Annotated[Literal["gpu", "cpu"], BeforeValidator(lambda kind: str(kind).strip().lower())]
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
    """The share of the matrix rate that fused attention reaches, with no mask or a causal one."""
    masked_attention_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The same for the kernels that other masks and `cp` get, and for scans. The default is `attention_share`."""
    multiprocessors: Annotated[int, Field(ge=0)] = 0
    """Of a GPU. They make small matrix products slow. With 0, the shape does not count."""
    has_grouped_kernel: bool = False
    """Whether torch multiplies all of a rank's experts in one kernel, as it does in bfloat16 from the H100 on."""
    peak_tflops_16_bit: _Positive | None = None
    """The vendor's figure, of which the MFU is a share. The default is `tflops_16_bit`."""
    dispatch_microseconds: _Duration = 0.0
    """The host's time to issue one operator to a GPU, which computes meanwhile."""
    collective_microseconds: _Duration = 0.0
    """The same for a collective, with the wait for the slowest of its ranks' hosts."""
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of a pass that a pipeline loses at each hand-over, since equal passes do not take equally long."""
    host_microseconds: _Duration = 0.0
    """Python's time to gather, reduce or update one parameter. It is 0 for a GPU, which computes meanwhile."""
    update_gbytes_per_second: _Positive | None = None
    """Of parameters, that Adam updates. The default follows from the memory's rate, and ignores caches."""


class Link(Record):
    """One kind of transfer, as measured on some number of ranks."""

    ranks: _Count
    gbytes_per_second: _Positive
    latency_microseconds: _Duration


class IntraNode(Record):
    gbytes_per_second: _Positive
    """Bus bandwidth per device, as nccl-tests reports it."""
    latency_microseconds: _Duration
    """Between two ranks."""
    peer_gbytes_per_second: _Positive | None = None
    """Where the devices form a mesh: the rate to each other one. A narrow group then has only some of the links."""
    measured: dict[Transfer, list[Link]] = {}
    """Where there are such figures, they replace those above."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def link(self, kind: Any, ranks: int) -> Link:
        """The narrowest measurement that is wide enough, or else the widest."""
        if links := sorted(self.measured.get(kind, ()), key=lambda link: link.ranks):
            return next((link for link in links if link.ranks >= ranks), links[-1])
        latency = self.latency_microseconds * math.log2(max(ranks, 2))
        rate = min(self.gbytes_per_second, (self.peer_gbytes_per_second or math.inf) * max(ranks - 1, 1))
        return Link(ranks=ranks, gbytes_per_second=rate, latency_microseconds=latency)


class Domain(IntraNode):
    """Links like a node's that join several nodes, as NVLink does in an NVL72 rack."""

    nodes: _Count
    """At most."""


class InterNode(Record):
    gbit_per_node: _Positive
    latency_microseconds: _Duration
    measured: dict[Transfer, Link] = {}
    """Each among so many nodes, and with the rate of a whole node. They replace the two above."""
    congestion: Annotated[float, Field(ge=0)] = 0.2
    """The share by which a transfer takes longer, for each doubling of its nodes beyond eight."""

    @field_validator("measured")
    @classmethod
    def _check_nodes(cls, links: dict[Transfer, Link]) -> dict[Transfer, Link]:
        if any(link.ranks < 2 for link in links.values()):
            raise ValueError("ranks counts the nodes here, and must be 2 or more")
        return links

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class Host(Record):
    memory_gib: _Positive
    """Of a node."""
    gbytes_per_second: _Positive
    """Between it and one device."""
    update_gbytes_per_second: _Positive = 1.3
    """Of parameters, that one rank's Adam updates there. The default is one core's, which torchrun gives a rank."""

    @property
    def usable_bytes(self) -> int:
        return math.floor(self.memory_gib * GIB * _USABLE_ON_A_HOST)


class Cluster(Record):
    """Ranks are numbered node by node, as torchrun numbers them."""

    name: str
    nodes: _Count
    devices_per_node: _Count
    device: Device
    intra_node: IntraNode
    inter_node: InterNode
    domain: Domain | None = None
    host: Host | None = None
    measured: tuple[Part, ...] = ()
    """The parts whose figures were timed on a running job."""

    @model_validator(mode="before")
    @classmethod
    def _with_a_kind(cls, fields: Any) -> Any:
        """A file need not give it. Every CPU that stageplan has described has that name, or a time on the host."""
        if not isinstance(fields, dict) or not isinstance(device := fields.get("device"), dict):
            return fields
        is_like_cpu = str(fields.get("name")).lower().startswith("cpu") or device.get("host_microseconds")
        kind = "cpu" if is_like_cpu and not device.get("multiprocessors") else "gpu"
        return fields | {"device": {"kind": kind} | device}

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    def nodes_of(self, ranks: int) -> int:
        """How many nodes, or domains, so many neighbouring ranks fill. It is 1 unless they fill whole ones."""
        return 1 if ranks % self.joined_devices else ranks // self.joined_devices

    @property
    def joined_devices(self) -> int:
        """How many reach each other without the network. A job is taken to have equally many nodes in each domain."""
        most = self.domain.nodes if self.domain else 1
        return self.devices_per_node * max(
            count for count in range(1, min(most, self.nodes) + 1) if not self.nodes % count
        )

    @property
    def parts(self) -> list[Part]:
        """Those that a job of this size uses."""
        joined, width = self.joined_devices, self.devices_per_node
        is_used = {"inter_node": self.devices > joined, "domain": joined > width, "intra_node": width > 1}
        return [part for part in PARTS if is_used.get(part, True)]

    @property
    def assumes_network(self) -> bool:
        """Whether a job of this size uses one that is only a preset's guess."""
        name = self.name.removesuffix(CALIBRATED)  # perhaps on one node
        return "inter_node" in self.parts and name in preset_names() and self.inter_node == self.preset(name).inter_node

    def with_slower_network(self) -> "Cluster":
        return self.resized(inter_node_gbit=self.inter_node.gbit_per_node / NETWORK_SHORTFALL)

    @property
    def usable_memory_bytes(self) -> int:
        return math.floor(self.device.memory_gib * GIB * self.device.usable_share)

    @classmethod
    def preset(
        cls,
        name: str,
        nodes: int = 1,
        devices_per_node: int | None = None,
        memory_gib: float | None = None,
        inter_node_gbit: float | None = None,
    ) -> "Cluster":
        """A cluster of known hardware. `inter_node_gbit` is the network rate of one node."""
        if (key := str(name).strip().lower()) not in preset_names():
            raise InputError(f"There is no cluster preset {name!r}. Choose one of: {', '.join(preset_names())}.")
        fields = tomli.loads((_PRESETS / f"{key}.toml").read_text("utf-8"))
        return cls.model_validate(fields).resized(nodes, devices_per_node, memory_gib, inter_node_gbit)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Cluster":
        """Read a TOML file with the fields of a preset."""
        try:
            fields = tomli.loads(read_within(path, MOST_CLUSTER_FILE_BYTES).decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InputError(f"The cluster file {path} is not UTF-8 text. Save it as UTF-8.") from error
        except tomli.TOMLDecodeError as error:
            line = error.doc.split("\n")[error.lineno - 1].strip()[:80]
            raise InputError(
                f"The cluster file {path} is not valid TOML at line {error.lineno}, {line!r}: {error.msg}. "
                "Write names in quotes, and numbers without a unit."
            ) from error
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read the cluster file {path}: {error}") from error
        return cls._checked(fields, f"the cluster file {path}")

    def resized(
        self,
        nodes: int | None = None,
        devices_per_node: int | None = None,
        memory_gib: float | None = None,
        inter_node_gbit: float | None = None,
    ) -> "Cluster":
        """The same hardware with other counts, or with another size of memory or rate of network."""
        fields = self.model_dump()
        for record, name, number in (
            (fields, "nodes", nodes),
            (fields, "devices_per_node", devices_per_node),
            (fields["device"], "memory_gib", memory_gib),
            (fields["inter_node"], "gbit_per_node", inter_node_gbit),
        ):
            if number is not None:
                record[name] = number
        if inter_node_gbit not in (None, self.inter_node.gbit_per_node):
            fields["inter_node"]["measured"] = {}
            fields["measured"] = [part for part in self.measured if part != "inter_node"]
        return self._checked(fields, f"the cluster {self.name}")

    def with_device(self, **fields: Any) -> "Cluster":
        return self.model_copy(update={"device": self.device.model_copy(update=fields)})

    def with_host_memory(self, memory_gib: float) -> "Cluster":
        return self.model_copy(update={"host": self.host and self.host.model_copy(update={"memory_gib": memory_gib})})

    def as_preset(self) -> "Cluster | None":
        """The preset of its name, at its counts and sizes, if there is one."""
        if self.name not in preset_names():
            return None
        preset = self.preset(
            self.name, self.nodes, self.devices_per_node, self.device.memory_gib, self.inter_node.gbit_per_node
        )
        return preset.with_host_memory(self.host.memory_gib) if self.host else preset

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file that `load` reads."""
        write_text(path, tomli_w.dumps(self.model_dump(exclude_defaults=True)), "the cluster file")

    @classmethod
    def detect(cls) -> "Cluster":
        """The running job: its ranks, and this rank's device. It does not communicate."""
        from stageplan.cluster.detect import detected  # it needs torch, which reading a plan does not

        cluster, assumptions = detected()
        if said := " ".join(assumptions.values()):
            warnings.warn(f"{said} To plan with true figures, use Cluster.calibrate().", stacklevel=2)
        return cluster

    @classmethod
    def calibrate(cls) -> "Cluster":
        """The running job, with its devices and links measured. Every rank calls this. It takes under a minute."""
        from stageplan.runtime.measuring.calibration import calibrate  # the runtime imports this module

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


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _PRESETS.iterdir() if file.name.endswith(".toml"))

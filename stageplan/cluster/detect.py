"""What the running job's hardware is, as far as it can be told without measuring."""

import math
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist

from stageplan.cluster import launcher
from stageplan.cluster.cluster import GIB, Cluster
from stageplan.errors import InputError
from stageplan.fused_kernels import has_grouped_kernel

_PRESETS = {"H100": "h100-sxm", "RTX PRO 6000": "rtx-pro-6000", "RTX 5090": "rtx-5090", "RTX 4090": "rtx-4090"} | {
    name.upper(): name
    for name in ("h200", "h20", "gh200", "b200", "b300", "gb200", "gb300", "l40s", "mi300x", "mi355x")
}
"""By the words in a GPU's name."""
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_OTHER_FORMS = frozenset({"PCIE", "NVL", "MIG", "LAPTOP", "MAX"})


def backend_for(device_type: str, group: dist.ProcessGroup | None = None) -> str | None:
    """What carries such tensors. `get_backend` only repeats what the user has passed, and "undefined" for nothing."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device_type)


def uses_gpus() -> bool:
    """Whether this job computes on GPUs. A process group that the user made with gloo alone means that it does not."""
    return torch.cuda.is_available() and not (dist.is_initialized() and backend_for("cuda") in (None, "gloo"))


def own_gpu() -> int:
    """The GPU that the user chose, or the only one that this rank sees, or the local rank's."""
    count, local_rank = torch.cuda.device_count(), launcher.local_rank()
    if count == 1 or (torch.cuda.is_initialized() and torch.cuda.current_device() > 0):
        return torch.cuda.current_device()
    if local_rank >= count:
        raise InputError(f"Local rank {local_rank} has no GPU: this node shows {count}. Start one rank for each.")
    return local_rank


def own_device() -> torch.device:
    return torch.device("cuda", own_gpu()) if uses_gpus() else torch.device("cpu")


def device_memory_bytes() -> int:
    """Of this rank's GPU, or else of its machine."""
    if uses_gpus():
        return torch.cuda.get_device_properties(own_gpu()).total_memory
    return host_memory_bytes()


def host_memory_bytes() -> int:
    """The machine's, or less if a container has a limit."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return installed if limit == "max" else min(int(limit), installed)


def detected() -> tuple[Cluster, dict[str, str]]:
    """The running job as a preset, and what had to be assumed about some of its fields."""
    ranks = dist.get_world_size() if dist.is_initialized() else launcher.ranks()
    # Only torchrun and srun say how many ranks share a node. It is usual to start one for each GPU.
    usual = min(ranks, torch.cuda.device_count()) if uses_gpus() else ranks
    local_ranks = launcher.ranks_per_node() or usual
    per_node = math.gcd(ranks, local_ranks)
    memory_gib = device_memory_bytes() / GIB
    if not uses_gpus():
        return Cluster.preset("cpu", ranks // per_node, per_node, memory_gib / min(ranks, local_ranks)), {}

    gpu_name = torch.cuda.get_device_name(own_gpu())
    preset, unknown_gpu = preset_for(gpu_name, memory_gib)
    cluster = Cluster.preset(preset, ranks // per_node, per_node, memory_gib)
    cluster = cluster.with_host_memory(host_memory_bytes() / GIB * per_node / min(ranks, local_ranks))
    assumptions = {}
    if unknown_gpu:  # another GPU's peak would give a wrong MFU
        cluster = cluster.with_device(peak_tflops_16_bit=None).model_copy(update={"name": gpu_name, "domain": None})
        assumptions["device"] = unknown_gpu
    if not launcher.ranks_per_node() and ranks > usual:
        assumptions["devices_per_node"] = (
            f"LOCAL_WORLD_SIZE is not set. Assuming {usual} ranks on each node, one for each GPU that this one sees."
        )
    return cluster.with_device(has_grouped_kernel=has_grouped_kernel(own_device())), assumptions


def preset_for(gpu_name: str, memory_gib: float) -> tuple[str, str | None]:
    a100 = "a100-80gb" if memory_gib > 60 else "a100-40gb"
    words = re.findall(r"[A-Z0-9]+", gpu_name.upper())
    presets = {**_PRESETS, "A100": a100}
    preset = next((preset for name, preset in presets.items() if f" {name} " in f" {' '.join(words)} "), None)
    if preset and _OTHER_FORMS.isdisjoint(words):
        return preset, None
    speeds = f"the {preset} preset, whose links may be faster" if preset else "an L40S over PCIe"
    assumption = (
        f"There is no preset for the GPU {gpu_name!r}. Assuming its own {memory_gib:.0f} GiB, and the speeds of"
    )
    return preset or "l40s", f"{assumption} {speeds}."

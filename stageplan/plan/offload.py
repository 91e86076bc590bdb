"""What can rest in the host's memory in place of the device's."""

OFFLOADS = ("none", "state", "activations", "all")


def offloads_state(offload: str | None) -> bool:
    """The weights' shards, their gradients and the optimizer."""
    return offload in ("state", "all")


def offloads_activations(offload: str | None) -> bool:
    """What a block saves for backward. Of a recomputed block, that is its inputs."""
    return offload in ("activations", "all")


def effective_zero(zero: int, shards: int, offload: str | None) -> int:
    """One rank has nobody to share a copy with, but only FSDP fetches weights from the host."""
    return max(zero, 1) if offloads_state(offload) else zero if shards > 1 else 0

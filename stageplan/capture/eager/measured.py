"""What rehearsals have shown of a region's cost, and what follows for other sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stageplan.ir.work import Kernels, Site, Work


class Measured(NamedTuple):
    work: Work
    is_linear: bool
    """Whether its backward was autograd's own."""
    may_mix_rows: bool
    """Whether it had a batch norm, or needed all the example's rows."""
    autocast: torch.dtype | None
    """To which its own code has cast."""
    with_recomputed_layers: Work | None = None
    """If that saves memory."""
    tensor_bytes: int = 0
    """Of its arguments and results. Its arithmetic and its memory are taken to grow as they do."""
    looped_share: float = 0
    """The share of its calls that grow so too, as those in a loop over the rows do."""

    def beside(self, larger: "Measured") -> "Measured":
        """With what a rehearsal on more rows shows."""
        own, theirs = ((each.work.dispatches or (0, 0))[0] for each in (self, larger))
        more_bytes, more_calls = larger.tensor_bytes / self.tensor_bytes - 1, theirs / max(own, 1) - 1
        return self._replace(looped_share=min(max(more_calls / more_bytes, 0), 1) if more_bytes > 0 else 0)

    def at(self, tensor_bytes: float, site: Site) -> Work:
        work: Any = (site.variant and self.with_recomputed_layers) or self.work
        share = tensor_bytes / self.tensor_bytes
        calls = max(1 + self.looped_share * (share - 1), 1e-9)

        def scaled(kernels: Sequence[Kernels], dispatches: int) -> list[Kernels]:
            """A view costs only the host's time, which on a CPU is the device's too."""
            views = dispatches - sum(each.launches for each in kernels)
            return [
                each._replace(
                    launches=calls * each.launches, flops=share * each.flops, moved_bytes=share * each.moved_bytes
                )
                for each in (*kernels, *[Kernels(views)] * (site.on_cpu and views > 0))
            ]

        forward, backward = work.dispatches
        return work._replace(
            forward=scaled(work.forward, forward),
            backward=scaled(work.backward, backward) if site.trained else [],
            dispatches=(round(calls * forward), round(calls * backward) if site.trained else 0),
            saved_bytes=share * work.saved_bytes if site.trained else 0,
            temporary_bytes=share * work.temporary_bytes,
        )

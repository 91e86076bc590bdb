"""Which of torch's fused kernels a device has.

ROCm's torch calls an AMD GPU `cuda` too, and reports a capability for it: 9.4 for an MI300X. But its flash kernel
aligns windows at the top left, and its `grouped_mm` loops over the experts. So these count only on NVIDIA's GPUs.
"""

import torch


def has_flash_kernel(device: torch.device) -> bool:
    """FlashAttention-2, for sequences of different lengths and with windows."""
    return _nvidia_generation(device) >= 8


def has_grouped_kernel(device: torch.device) -> bool:
    return _nvidia_generation(device) in (9, 10)


def _nvidia_generation(device: torch.device) -> int:
    """The major compute capability, or 0 for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0

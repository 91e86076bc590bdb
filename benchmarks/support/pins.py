"""Layouts that several benchmarks time on two ranks."""

MICROBATCHES, CUT = 4, 3
STEP_PINS = {
    "searched": {},
    "fsdp 2": {"dp": 2, "zero": 3, "microbatches": 1},
    "tp 2": {"tp": 2, "split_weights": True, "microbatches": 1},
    "pp 2": {"cuts": [f"model.layers.{CUT}"], "schedule": "1f1b", "microbatches": MICROBATCHES},
}
"""The Llama's plans that are timed beside hand-written steps, and beside another commit's."""
LAYOUTS = [
    {},
    {"dp": 2, "zero": 0, "microbatches": 4},
    {"dp": 2, "zero": 1, "microbatches": 2},
    {"dp": 2, "zero": 3, "microbatches": 1},
    {"dp": 2, "zero": 2, "microbatches": 2, "recompute": "full"},
    {"tp": 2, "microbatches": 1, "split_weights": True},
    {"pp": 2, "microbatches": 2, "schedule": "gpipe"},
    {"pp": 2, "microbatches": 4, "schedule": "1f1b"},
    {"pp": 2, "microbatches": 4, "schedule": "zbv"},
]
"""Pins for two ranks. The first leaves everything to the search."""

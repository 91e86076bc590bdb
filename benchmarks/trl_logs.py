"""Compares the logs of 20 updates of TRL's trainers on two CPU ranks with the stock class's under DDP.

    make bench NAME=trl-logs [ONLY="DPO KTO"]

The model is a tiny Llama, and the words are random.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import stageplan as sp
from tests.support.ranks import Ranks
from tests.support.trainers import launched
from tests.trainer.test_trl import LAYOUTS, trainer_of

UPDATES, TARGET = 20, 1e-3


def logs(kind, layout, folder):
    """Without a layout, the stock class's."""
    with launched(), contextlib.redirect_stdout(io.StringIO()):
        wrap = (lambda cls: sp.trainer(cls, layout=LAYOUTS[layout])) if layout else lambda cls: cls
        trainer = trainer_of(kind, wrap, Path(folder), {"max_steps": UPDATES, "gradient_accumulation_steps": 2})
        trainer.train()
    return trainer.state.log_history[:UPDATES]


if __name__ == "__main__":
    ranks, worst = Ranks(2), 0.0
    with tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[1:] or ("DPO", "KTO", "Reward", "Distillation"):
            expected, _ = ranks.run(logs, kind, None, folder)
            for layout in ("pp", "zero-3", "tp"):
                pairs = list(zip(ranks.run(logs, kind, layout, folder)[0], expected, strict=True))
                errors = {
                    key: max(abs(ours[key] - theirs[key]) for ours, theirs in pairs) for key in ("loss", "grad_norm")
                }
                print(f"{kind}, {layout}:", *(f"{key} within {error:.1e}" for key, error in errors.items()), flush=True)
                worst = max(worst, *errors.values())
    ranks.close()
    print(f"The worst absolute difference is {worst:.1e} (target {TARGET})")
    sys.exit(worst > TARGET)

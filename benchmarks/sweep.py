"""Steps every causal, image-text-to-text and speech family of transformers on two CPU ranks, against one process.

make bench NAME=sweep [ONLY="causal llava ..."]
"""

import collections
import dataclasses
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers

import stageplan as sp
from tests.support import tiny
from tests.support.compare import Pair
from tests.support.ranks import Ranks

LAYOUTS = {
    "ZeRO-3": (sp.Layout(pp=1, dp=2, zero=3, microbatches=1, recompute="none"), 0.97),
    "pipeline": (sp.Layout(pp=2, microbatches=2, schedule="1f1b", recompute="none"), 0.90),
}
"""Each with the share of the families that must match."""
MATCHES, REFUSED, WRONG, FAILS = "matches", "refused", "WRONG", "FAILS"


def planned(model, batch, layout):
    """Where rows interact, as in batch norm, a pipeline has one microbatch."""
    try:
        return Pair(lambda: model, batch, layout)
    except sp.LayoutError as error:
        if layout.microbatches == 1 or "microbatches=1" not in str(error):
            raise
        return Pair(lambda: model, batch, dataclasses.replace(layout, microbatches=1, schedule="gpipe"))


def outcome(kind, family, layout, dtype=torch.float32):
    """On each rank. None if one process cannot train it."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        model, batch = tiny.built(kind, family)
    except tiny.NotTiny:
        return None
    try:
        batch = {name: each.to(dtype) if each.is_floating_point() else each for name, each in batch.items()}
        pair = planned(model.to(dtype), batch, layout)
        pair.step(batch)
    except sp.StageplanError as error:
        return REFUSED, " ".join(str(error).split())
    except AssertionError as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename.endswith("compare.py"):
            return WRONG, str(error)
        raise
    plan = pair.parallel.plan
    remarks = [region.name + "!" * region.on_whole_batch for region in plan.eager]
    return MATCHES, ", ".join(remarks + ["in one microbatch"] * (plan.microbatches < layout.microbatches))


def on_ranks(ranks, *case):
    """A gradient that is zero in theory, as of a bias before a batch norm, is all rounding. float64 tells."""
    if (found := in_one_dtype(ranks, *case)) and found[0] == WRONG:
        again = in_one_dtype(ranks, *case, torch.float64)
        return (MATCHES, f"in float64, where in float32 {found[1]}") if again[0] == MATCHES else found
    return found


def in_one_dtype(ranks, *case):
    found = ranks.outcomes(outcome, *case, timeout=180)
    if raised := [detail or "died" for how, detail in found.values() if how != "returned"]:
        return FAILS, " ".join(raised[0].splitlines()[-6:])
    if len(found) < ranks.count:
        return FAILS, "It takes over three minutes."
    return min((detail for _, detail in found.values()), key=lambda each: each is None or each[0] == MATCHES)


if __name__ == "__main__":
    print(f"torch {torch.__version__}, transformers {transformers.__version__}. A ! marks a region on the whole batch.")
    ranks, counts, unbuilt = Ranks(2), collections.defaultdict(collections.Counter), []
    ranks.captures = Path((folder := tempfile.TemporaryDirectory()).name)  # both layouts have one graph
    for kind, family in (each for each in tiny.families() if not sys.argv[1:] or {*each} & {*sys.argv[1:]}):
        for name, (layout, _) in LAYOUTS.items():
            if (found := on_ranks(ranks, kind, family, layout)) is None:
                unbuilt.append(f"{family} ({kind})")
                break
            counts[name][found[0]] += 1
            print(f"{kind:9}{family:26}{name:10}{found[0]:9}{found[1][:600]}", flush=True)
    ranks.close()
    print(f"{len(unbuilt)} cannot be built tiny here, or do not train in one process: {', '.join(unbuilt)}")
    shares = {name: own[MATCHES] / own.total() for name, own in counts.items()}
    for name, own in counts.items():
        print(f"{name}: {dict(own)}; {shares[name]:.1%} match (target {LAYOUTS[name][1]:.0%})")
    sys.exit(any(shares[name] < LAYOUTS[name][1] or own[WRONG] or own[FAILS] for name, own in counts.items()))

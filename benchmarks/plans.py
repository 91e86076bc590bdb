"""The predicted step of the plan that the search finds, beside another commit's, for dense, sparse and long models.

    make bench NAME=plans [BASELINE=commit] [ONLY=Mixtral]

Each commit predicts with its own cost model, so a change of that shows here too.
"""

import json
import sys

from support.baseline import COMMIT, ROOT, answer_of, check_import, checked_out, started_with

NO_SLOWER = 1.001  # the ILP may break a tie another way
CASES = {
    "Llama-3-8B": {"model": "8B", "nodes": 8, "rows": 128},
    "Llama-3-70B, A100s": {"model": "70B", "nodes": 8, "rows": 128, "preset": "a100-80gb"},
    "Llama-3-405B": {"model": "405B", "nodes": 2048, "rows": 2048},
    "GPT-3 13B, 100 Gbit/s": {"model": "GPT-3 13B", "nodes": 8, "rows": 512, "length": 2048, "network": 100},
    "Mixtral-8x7B": {"model": "Mixtral-8x7B", "nodes": 8, "rows": 256, "length": 4096, "compile": True},
    "Qwen3-30B-A3B": {"model": "Qwen3-30B-A3B", "nodes": 2, "rows": 128, "length": 4096},
    "Mixtral-8x7B, few rows": {"model": "Mixtral-8x7B", "nodes": 4, "rows": 32, "length": 2048},
    "Llama-3-8B at 128k": {"model": "8B", "nodes": 4, "rows": 4, "length": 131_072},
    "Llama-3-70B at 32k": {"model": "70B", "nodes": 8, "rows": 16, "length": 32_768, "compile": True},
}


def search(model, nodes, rows, length=8192, preset="h100-sxm", network=None, compile=False):
    from support.large_models import on_meta, planner_for

    import stageplan as sp

    check_import()
    cluster = sp.Cluster.preset(preset, nodes, inter_node_gbit=network)
    plan = planner_for(on_meta(model), rows, length, compile).search(cluster)
    print(json.dumps([plan.step_seconds, str(plan).splitlines()[1].strip()]), flush=True)


def compare(name, now, then):
    (seconds, layout), (other_seconds, other_layout) = (json.loads(answer_of(process)) for process in (now, then))
    print(f"{name:24}{seconds:9.3f}{other_seconds:9.3f}{seconds / other_seconds:8.4f}  {layout}", flush=True)
    if layout != other_layout:
        print(f"{'':46}then: {other_layout}")
    return seconds <= other_seconds * NO_SLOWER


if sys.argv[1:2] == ["search"]:
    for name in sys.argv[2:]:
        search(**CASES[name])
    sys.exit()
names = [name for name in CASES if any(part in name for part in sys.argv[1:] or [""])]
if not names:
    sys.exit(f"ONLY must be a part of one of these: {'; '.join(CASES)}")
with (
    checked_out() as other,
    started_with(ROOT, __file__, "search", *names) as now,
    started_with(other, __file__, "search", *names) as then,
):
    print(f"{'seconds a step':24}{'now':>9}{'then':>9}{'ratio':>8}  to {COMMIT} (limit {NO_SLOWER})")
    sys.exit(sum(not compare(name, now, then) for name in names) > 0)

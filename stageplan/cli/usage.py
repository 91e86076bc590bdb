"""The script and the torchrun line that train with a plan."""

from collections.abc import Sequence
from pathlib import Path

from stageplan.plan.plan import Plan

_LOOP = """\
optimizer = torch.optim.AdamW(parallel.parameters())
for _ in range(3):
    loss = parallel.step(batch{target})
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {{loss:.3f}}")"""


def usage(plan: Plan, code: str, arguments: Sequence[str], saved: Path | None) -> str:
    """`code` makes `model` and `batch`. A plan that was not saved is given by its pins."""
    chosen = [f"plan={str(saved.expanduser())!r}"] if saved else _pins(plan, arguments)
    imports = "import json\nfrom pathlib import Path\n\n" * ("json.loads" in code)
    call = f"parallel = sp.parallelize({', '.join(['model', 'batch', *chosen, *arguments])})"
    loop = _LOOP.format(target=', options.get("target")' * ("**options" in arguments))
    script = f"{imports}import stageplan as sp\nimport torch\n{code}\n{call}\n{loop}"
    nodes, width = plan.cluster.nodes, plan.cluster.devices_per_node
    meeting = f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29500" if nodes > 1 else "--standalone"
    where = " on every node, with the first node's address for HOST" * (nodes > 1)
    hint = "" if saved else " With -o plan.json, it would load the plan and not search again."
    return (
        f"\nSave this as train.py.{hint}\n\n{script}\n\n"
        f"Run it{where}:\n\ntorchrun {meeting} --nproc-per-node {width} train.py"
    )


def _pins(plan: Plan, arguments: Sequence[str]) -> list[str]:
    precision, pins = plan.subject.precision, [f"layout=sp.{plan.layout!r}"]
    if "**options" in arguments:  # which may hold these too
        return pins
    if precision:
        pins.append(f"mp_policy=torch.distributed.fsdp.MixedPrecisionPolicy(torch.{precision.param_dtype})")
    return pins + ["compile=True"] * plan.subject.compile

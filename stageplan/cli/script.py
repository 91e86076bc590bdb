"""The script and the torchrun line that train with a plan."""

from collections.abc import Mapping
from pathlib import Path

from stageplan.plan.plan import Plan

_LOOP = """\
optimizer = torch.optim.AdamW(parallel.parameters())
for _ in range(3):
    loss = parallel.step(batch{target})
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(f"loss {{loss:.3f}}")"""


def usage(plan: Plan, code: str, arguments: Mapping[str, str], saved: Path | None) -> str:
    """`code` makes `model` and `batch`. A plan that was not saved is given by its pins."""
    chosen = {"plan": repr(str(saved.expanduser()))} if saved else _pins(plan)
    imports = "import json\nfrom pathlib import Path\n\n" * ("json.loads" in code)
    named = "".join(f"    {name}={value},\n" for name, value in {**chosen, **arguments}.items())
    loop = _LOOP.format(target=f", {arguments['target']}" if "target" in arguments else "")
    call = f"parallel = sp.parallelize(\n    model,\n    batch,\n{named})"
    script = f"{imports}import stageplan as sp\nimport torch\n{code}\n{call}\n{loop}"
    nodes, width = plan.cluster.nodes, plan.cluster.devices_per_node
    meeting = f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29500" if nodes > 1 else "--standalone"
    where = " on every node, with the first node's address for HOST" * (nodes > 1)
    hint = "" if saved else " With -o plan.json, it would load the plan and not search again."
    return (
        f"\nSave this as train.py.{hint}\n\n{script}\n\n"
        f"Run it{where}:\n\ntorchrun {meeting} --nproc-per-node {width} train.py"
    )


def _pins(plan: Plan) -> dict[str, str]:
    precision, pins = plan.subject.precision, {"layout": f"sp.{plan.layout!r}"}
    if precision:
        fields = (f"{name}={f'torch.{v}' if isinstance(v, str) else v}" for name, v in precision if v is not None)
        pins["mp_policy"] = f"torch.distributed.fsdp.MixedPrecisionPolicy({', '.join(fields)})"
    return pins | ({"compile": "True"} if plan.subject.compile else {})

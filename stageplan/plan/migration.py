"""Brings the fields of an older plan file up to date as it is read, so that no other code knows of earlier formats.

| format | what it added                                                           |
|--------|-------------------------------------------------------------------------|
| 2      | several stages on a submesh, shard groups, and a stage's time by use    |
| 3      | `work` and `trials`. The presets got other speeds.                      |
| 4      | `cp`                                                                    |
| 5      | `ep` and `exact_loss`                                                   |
| 6      | `master_weights`, and exact results where rows interact inside a model  |
| 7      | a block's `level` of recomputation, in place of two flags               |
| 8      | `eager`                                                                 |
| 9      | a cluster's `domain`, `host`, mesh links, `congestion`, share for       |
|        | masked attention, and what of it was measured; the step's seconds on a  |
|        | slow network, and with `compile`                                        |
| 10     | `called` and `generation`                                               |
| 11     | a custom schedule's `table`, and a sharding's `overlapped`              |
| 12     | `offload`, the `optimizer` that was planned for, and `quantised`        |
"""

from typing import Any

from stageplan.cluster.cluster import preset_names


def migrate(plan: dict[str, Any], version: int) -> None:
    """In place."""
    layout = plan["layout"]
    if version < 7:
        _from_format_6(plan)
    if version < 2:  # one stage on a submesh, sharded over the whole data axis
        whole_axis = layout["dp"] if isinstance(layout["dp"], int) else None
        layout.update(chunks=1, shard_group=whole_axis if layout["zero"] else 1)
    if version < 6:  # such a plan keeps the precision and the treatment of rows that it was made with
        plan["subject"].update(averages_inside=True, master_weights=False)
    if plan["subject"].get("exact_loss") is None:  # before format 5, also if it was saved again since
        plan["subject"]["exact_loss"] = False
    for each in (plan, *plan.get("alternatives", ()), *plan.get("trials", ())):
        if version < 4:
            each["layout"]["cp"] = 1
        if version < 5:
            each["layout"]["ep"] = 1
        if version < 12:
            each["layout"]["offload"] = "none"


def _from_format_6(plan: dict[str, Any]) -> None:
    """It may lack what formats 1 and 2 lack, if it is one of those that was saved again."""
    for stage in plan["stages"]:
        for block in stage["blocks"]:
            level = "selective" if block.pop("selective", False) else "full"
            block["level"] = level if block.pop("recompute") else "none"
        if stage.get("time") is None:
            passes = plan["layout"]["microbatches"] * (stage["forward_seconds"] + stage["backward_seconds"])
            stage["time"] = {"computation": passes, "optimizer": stage["update_seconds"]}
    if plan.get("work") is None:  # before format 3, when the presets had other speeds
        plan["work"] = {"flops": 0, "is_16_bit": False, "length": None}
        plan["is_for_preset"] = plan["cluster"]["name"] in preset_names()

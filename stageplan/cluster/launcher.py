"""What the launcher's environment variables say of this process: torchrun's, or else Slurm's."""

import os


def srun_tasks() -> int:
    """How many processes `srun` has started side by side, where torchrun has not numbered them. Otherwise 1.

    With `WORLD_SIZE=1`, the user says that each is a job of its own.
    """
    is_placed = "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1"
    return 1 if is_placed else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def rank() -> int | None:
    """None for a process that has no others to meet, or no address at which to meet them."""
    if "RANK" in os.environ:
        return int(os.environ["RANK"])
    has_address = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["SLURM_PROCID"]) if srun_tasks() > 1 and has_address else None


def ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1 if rank() is None else srun_tasks()))


def tasks_left_apart() -> int:
    """For a process that runs alone: how many tasks Slurm has set aside for its job, unless the user has said 1."""
    is_meant = os.environ.get("WORLD_SIZE") == "1"
    return 1 if is_meant else int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", 1)))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))


def ranks_per_node() -> int | None:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if srun_tasks() > 1 and "SLURM_STEP_NUM_NODES" in os.environ:
        return -(-srun_tasks() // int(os.environ["SLURM_STEP_NUM_NODES"]))
    return None

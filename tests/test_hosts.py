"""A job on two hosts, one of which may be lost. `make test-hosts` needs root and iproute2."""

import contextlib
import json
import time

import pytest

from tests.support.hosts import ADDRESSES, ARE_AVAILABLE, run_on_both, torchrun_on, two_hosts
from tests.support.processes import TORCHRUN, kill, numbers, output_of, run

pytestmark = [pytest.mark.long, pytest.mark.skipif(not ARE_AVAILABLE, reason="It needs root and iproute2.")]
SCRIPT = """
import torch
from tests.support.compare import Pair
from tests.support.models import llama, tokens
import stageplan as sp

pair = Pair(lambda: llama(2), tokens(), sp.Layout(pp=2, dp=2, zero=3), cache="plans")
if torch.distributed.get_rank() % 2 == 0:
    print("nodes", pair.parallel.plan.cluster.nodes, "gbit", pair.parallel.plan.cluster.inter_node.gbit_per_node)
optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (pair.parallel, pair.reference)]
for _ in range(3):
    loss = pair.step(tokens())  # which compares the gradients with one process
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if torch.distributed.get_rank() % 2 == 0:
        print("loss", float(loss))
"""


def test_two_hosts_train_as_one_job_and_a_second_launch_finds_the_first_ones_plan(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
        (folder / "train.py").write_text(SCRIPT)
    with two_hosts(mbit=50) as hosts:
        first, second = run_on_both(hosts, 2, "train.py", folders=folders)
        stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/plans/*")}
        assert run_on_both(hosts, 2, "train.py", folders=folders)[0] == first
    assert first == second and numbers("nodes", first) == [2] and numbers("gbit", first)[0] < 0.1
    assert numbers("loss", first)[2] < numbers("loss", first)[0]
    assert sorted(path.suffix for path in stored if folders[0] in path.parents) == [".json", ".toml"]
    assert stored == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/plans/*")} and len(stored) == 2


LOGGING = """
import json, os, time
from pathlib import Path
import torch
import stageplan as sp
from tests.support.models import llama, tokens

torch.manual_seed(0)
model, data = llama(2), [{"input_ids": ids, "labels": ids} for ids in tokens(22, 8)["input_ids"]]

def log(step, loss):
    if torch.distributed.get_rank() == 0:
        with open("log", "a") as file:
            print(json.dumps([step, float(loss), torch.distributed.get_world_size()]), file=file)
    if step == 4 and torch.distributed.get_world_size() > 1 and "WAITS" in os.environ:
        time.sleep(5)  # for the loss of a host
"""
LOOPS = {
    "own": """
batches = sp.Batches(data, 4)
parallel = sp.parallelize(model, next(iter(batches)), timeout=20)
batches.follow(parallel)
optimizer = torch.optim.AdamW(parallel.parameters(), 1e-2)
step = parallel.load_checkpoint("saved", optimizer, batches)["step"] if Path("saved/checkpoint.json").exists() else 0
while step < 12:
    for batch in batches:
        step += 1
        log(step, parallel.step(batch, local=True))
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 0:
            parallel.save_checkpoint("saved", optimizer, {"step": step}, batches)
""",
    "trainer": """
import transformers

class Logging(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            log(state.global_step, logs["loss"])

arguments = transformers.TrainingArguments(
    "saved", per_device_train_batch_size=2, max_steps=12, save_steps=3, logging_steps=1, learning_rate=1e-2,
    use_cpu=True,
)
trainer = sp.trainer(transformers.Trainer, timeout=20)(model, arguments, train_dataset=data, callbacks=[Logging()])
trainer.train(resume_from_checkpoint=any(Path("saved").glob("checkpoint-*")))
""",
}


def logged(folder):
    path = folder / "log"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize("loop", LOOPS)
def test_a_host_that_outlives_the_other_ends_with_the_losses_of_an_unbroken_run(tmp_path, loop):
    (script := tmp_path / "train.py").write_text(LOGGING + LOOPS[loop])
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    for folder in (broken, unbroken):
        folder.mkdir()
    run(*TORCHRUN, "--standalone", "--nproc-per-node", 2, script, cwd=unbroken)

    job = "--nnodes", "1:2", "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"{ADDRESSES[0]}:29400"
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        settings = [f"is_host={int(not at)},last_call_timeout=15,keep_alive_interval=2" for at in range(2)]
        options = {"cwd": broken, "environment": {"WAITS": "1"}}
        first, second = (
            stack.enter_context(torchrun_on(hosts, at, *job, "--rdzv-conf", settings[at], script, **options))
            for at in range(2)
        )
        while len(logged(broken)) < 4 and first.poll() is None:
            time.sleep(0.2)
        kill(second)
        if loop == "trainer":  # as if the loss had come in the middle of a save
            (broken / "saved" / "checkpoint-4").mkdir()
        output_of(first)
    steps, losses, ranks = zip(*logged(broken))
    assert steps == (1, 2, 3, 4, *range(4, 13)) and ranks == (2,) * 4 + (1,) * 9
    assert losses[:3] + losses[4:] == pytest.approx([loss for _, loss, _ in logged(unbroken)], rel=1e-3)

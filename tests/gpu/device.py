"""The device that the checks run on, and processes of their own to run them in."""

import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

IS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if IS_GPU else "cpu")
BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16)


def to_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def wait_for_device():
    if IS_GPU:
        torch.cuda.synchronize()


def in_a_new_process(function, *args, seconds=300):
    return in_new_processes(function, *args, seconds=seconds)[0]


def in_new_processes(function, *args, environments=({},), seconds=300):
    """What `function` returns in each of as many processes as there are environments."""
    context, running, results = multiprocessing.get_context("spawn"), {}, {}
    deadline = time.monotonic() + seconds
    try:
        for environment in environments:
            ours, theirs = context.Pipe()
            running[ours] = context.Process(target=_run, args=(theirs, environment, function, args))
            running[ours].start()
            theirs.close()
        while waiting := [pipe for pipe in running if pipe not in results]:
            if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
                raise TimeoutError(f"no answer in {seconds:.0f} s")
            for pipe in ready:
                try:
                    has_failed, results[pipe] = pipe.recv()
                except EOFError:
                    raise RuntimeError("the process died") from None
                if has_failed:
                    raise RuntimeError(results[pipe])
        for pipe in running:
            pipe.close()
        for process in running.values():
            process.join(10)
        return [results[pipe] for pipe in running]
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _run(pipe, environment, function, args):
    os.environ.update(environment)
    if not IS_GPU:  # it traces and partitions the same graphs, and waits for no C++ compiler
        torch.compiler.set_stance(force_backend="aot_eager")
    try:
        pipe.send((False, function(*args)))
    except BaseException as error:
        traceback.print_exc()
        pipe.send((True, f"{type(error).__name__}: {error}"))
    pipe.poll(None)  # another rank may still need this one's store

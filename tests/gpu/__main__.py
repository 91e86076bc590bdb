"""`make test-gpu`: everything that one GPU can show, in under eight minutes and with no network.

Without a GPU it runs small on the CPU. Name checks to run only those: `python -m tests.gpu calibration`.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.gpu import checks, few_devices, two_ranks
from tests.gpu.checks import Row
from tests.gpu.device import IS_GPU

MOST_SECONDS, LEAST_SECONDS = 470, 20
AT_ONCE = min(max(os.cpu_count() // 2, 1), 6)


def cuda_tests(seconds):
    """pytest prints for itself."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", f"--numprocesses={AT_ONCE}", Path(__file__).parent]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the processes that its cases started
    return [Row("cuda tests", checks.verdict(status == 0), "tests/gpu/test_cuda.py")]


# Each with the most seconds that it may take, while there are that many left.
UNTIMED = {
    cuda_tests: 170,
    two_ranks.check_on_two_ranks: 200,
    two_ranks.trainer_on_two_ranks: 120,
    two_ranks.interfaces_on_two_ranks: 150,
    checks.stageplan_check: 90,
    checks.trainer: 90,
}
TIMED = {
    checks.main_job: 90,
    checks.main_job_compiled: 150,
    checks.first_rank_of_a_large_plan: 90,
    checks.long_rows: 90,
    checks.experts: 60,
    few_devices.offloading: 60,
    few_devices.qlora: 60,
    few_devices.float8: 120,
    checks.calibration: 60,
    checks.last_rank_of_a_large_plan: 90,
}
CHECKS = UNTIMED | TIMED


def rows_of(check, start):
    name, elapsed = check.__name__.replace("_", " "), time.monotonic() - start
    print(f"[{elapsed:3.0f} s] {name}", flush=True)
    if MOST_SECONDS - elapsed < LEAST_SECONDS:
        return [Row(name, "not run", f"no time is left; run python -m tests.gpu {check.__name__}")]
    try:
        return check(min(CHECKS[check], MOST_SECONDS - elapsed))
    except Exception as error:
        return [Row(name, "FAILED", str(error))]


def main(names):
    if unknown := set(names) - {check.__name__ for check in CHECKS}:
        sys.exit(f"There is no check {min(unknown)}. Choose from: {', '.join(check.__name__ for check in CHECKS)}.")
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    start, rows = time.monotonic(), []
    for group, at_once in ((UNTIMED, AT_ONCE), (TIMED, 1)):
        chosen = [check for check in group if not names or check.__name__ in names]
        with ThreadPoolExecutor(at_once) as pool:
            rows += itertools.chain(*pool.map(lambda check: rows_of(check, start), chosen))

    device = torch.cuda.get_device_name() if IS_GPU else "the CPU: there is NO GPU, so these are the small forms"
    print(f"\ntorch {torch.__version__} on {device}. {time.monotonic() - start:.0f} s in all.\n")
    width = max(len(row.check) for row in rows)
    for check, result, figures in [Row("check", "result", "figures"), *rows]:
        print(f"{check:{width}}  {result:11}  {' '.join(figures.split())[:200]}")
    sys.exit(any(row.result in ("FAILED", "not run") for row in rows))


if __name__ == "__main__":
    main(sys.argv[1:])

"""The CPU time of a table of four node counts for Llama-3-70B, beside that of one plan: `make bench NAME=sizing`."""

import resource
import subprocess
import sys

MOST_RATIO, COUNTS = 2.5, ("8", "16", "32", "64")
COMMAND = "-m stageplan plan examples/llama-3-70b.json --cluster h100-sxm --batch 512 --seq-len 8192 --nodes"


def cpu_seconds(nodes):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *COMMAND.split(), nodes], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"--nodes {nodes}: {seconds:.1f} CPU s", flush=True)
    return seconds


alone = [cpu_seconds(count) for count in COUNTS]
ratio = cpu_seconds(",".join(COUNTS)) / (sum(alone) / len(alone))
print(f"the table over the mean plan: {ratio:.2f} (limit {MOST_RATIO})")
sys.exit(ratio > MOST_RATIO)

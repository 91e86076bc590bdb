"""Installs the last commit into a new environment, and uses it outside the checkout."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support.models import llama
from tests.support.processes import ENVIRONMENT, ROOT, numbers

pytestmark = pytest.mark.long


def test_a_wheel_and_a_git_url_plan_and_train(tmp_path):
    def call(program, *arguments):
        command = [tmp_path / "env" / "bin" / program, *map(str, arguments)]
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": ""}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=900)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    call("pip", "install", f"torch=={torch.__version__.partition('+')[0]}")
    call("pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    llama(2).config.save_pretrained(tmp_path)
    for source in (f"{next(tmp_path.glob('*.whl'))}[hf]", f"git+{ROOT.as_uri()}"):
        call("pip", "install", source)
        assert str(tmp_path) in call("python", "-c", "import stageplan; print(stageplan.__file__)")
        flags = "--cluster cpu --devices-per-node 2 --pp 2 --batch 4 --seq-len 16 -o plan.json --html plan.html"
        text = call("stageplan", "plan", "config.json", *flags.split())
        assert "Where the time goes" in (tmp_path / "plan.html").read_text("utf-8")
        script, command = re.search(r"train.py.\n\n(.*)\n\nRun it:\n\n(.*)", text, re.DOTALL).groups()
        (tmp_path / "train.py").write_text(script)
        losses = numbers(
            "loss", call("torchrun", "--local-addr", "127.0.0.1", *command.split()[1:]).replace("loss", " loss")
        )
        assert min(losses) < max(losses)
        call("pip", "uninstall", "--yes", "stageplan")

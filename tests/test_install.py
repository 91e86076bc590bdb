"""Installs the last commit into a new environment, and uses it outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.models import llama
from tests.support.processes import ENVIRONMENT, EXAMPLES, ROOT, numbers
from tests.test_examples import FINE_TUNING

pytestmark = pytest.mark.long


@pytest.fixture
def call(tmp_path):
    """Runs a program of a new environment, which has torch. The folder has a wheel of the last commit."""

    def call(program, *arguments):
        command = [tmp_path / "env" / "bin" / program, *map(str, arguments)]
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": ""}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=900)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    call("pip", "install", f"torch=={torch.__version__.partition('+')[0]}")
    call("pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    return call


def test_the_fine_tuning_examples_run_from_a_wheel(tmp_path, call):
    call("pip", "install", f"{next(tmp_path.glob('*.whl'))}[trl]")
    for name, assert_learns in FINE_TUNING.items():
        script = shutil.copy(source := EXAMPLES / f"{name}.py", tmp_path)
        for packages in re.findall(r"^ +pip install (.*)", source.read_text("utf-8"), re.MULTILINE):
            call("pip", "install", *packages.split())
        assert_learns(call("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, script))


def test_a_wheel_and_a_git_url_plan_and_train(tmp_path, call):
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

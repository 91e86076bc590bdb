"""torchao is installed in a folder of its own. Beside transformers, every process would import it."""

import importlib
import sys
from pathlib import Path
from unittest import mock

APART = Path(sys.prefix, "apart")


def torchao(part):
    with mock.patch.object(sys, "path", [*sys.path, str(APART)]):
        return importlib.import_module(f"torchao.{part}")

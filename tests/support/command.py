"""Calls the command line in this process, which has done the imports."""

import contextlib
import io
import sys
from unittest import mock

import pytest

from stageplan.cli.main import main


def stageplan(*arguments):
    """The exit status, or the error that gives 1, and what was printed."""
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with (
        mock.patch.object(sys, "argv", ["stageplan", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    output.seek(0)
    return exit.value.code, output.read()

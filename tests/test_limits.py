import pytest
from torch import nn

import stageplan as sp
from tests.support.models import Calling, mlp, randn


def test_a_file_over_its_limit_is_refused_unread(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**40)
    for load, limit in ((sp.Cluster.load, 1), (sp.Plan.load, 256)):
        with pytest.raises(sp.InputError, match=f"larger than the limit of {limit} MiB"):
            load(tmp_path / "large")


def endless(m, x):
    while True:
        x = m.layer(x)


@pytest.mark.parametrize(
    ("limit", "build", "things"),
    [
        (
            "capture.tracing.watcher.MOST_TRACED_CALLS",
            lambda: Calling(endless, layer=nn.Linear(8, 8)),
            "calls of torch",
        ),
        ("capture.to_ir.MOST_OPERATORS", lambda: mlp(12), "operators"),
        ("capture.capture.MOST_MODULES", lambda: mlp(12), "modules"),
    ],
)
@pytest.mark.own_captures
def test_a_graph_over_its_limit_is_refused(monkeypatch, limit, build, things):
    monkeypatch.setattr(f"stageplan.{limit}", 40)
    monkeypatch.setattr("stageplan.capture.eager.rehearsing.sparing.MOST_REHEARSED_CALLS", 40)
    with pytest.raises(sp.CaptureError, match=f"over 40 {things}"):
        sp.Planner(build(), randn(4, 8), loss_fn=lambda output, _: output.mean())


def test_too_many_microbatches():
    with pytest.raises(sp.LayoutError, match="at most 16,384"):
        sp.Layout(microbatches=10**9)

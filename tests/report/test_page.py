from html.parser import HTMLParser

import pytest

import stageplan as sp
from stageplan.report import figures
from tests.support.plans import NAMES, plan_with_odd_names


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def plan():
    return plan_with_odd_names()


@pytest.mark.parametrize("render", [sp.Plan.to_html, sp.Plan._repr_html_])
def test_names_stay_text_and_nothing_is_fetched(plan, render):
    page = Page(render(plan))
    assert all(name in page.text for name in NAMES)
    assert {tag for tag, _ in page.tags}.isdisjoint({"script", "img", "link", "iframe"})
    assert not any({"src", "href", "onerror"} & attributes.keys() for _, attributes in page.tags)
    assert all(other.reason in page.text for other in plan.alternatives) and plan.alternatives


def test_a_name_cannot_steer_the_terminal(plan):
    subject = plan.subject.model_copy(update={"model": "\x1b[2J"})
    assert "Plan for \\x1b[2J (" in str(plan.model_copy(update={"subject": subject}))


def test_the_timeline_has_every_pass_and_ends_with_the_step(plan):
    rows = figures.timeline_rows(plan, figures.predicted_spans(plan), plan.step_seconds)
    for bars in rows.values():
        assert [sum(bar.kind == kind for bar in bars) for kind in "FBW"] == [2 * plan.microbatches] * 3
    assert max(bar.left + bar.width for bars in rows.values() for bar in bars) == pytest.approx(100)


def test_a_page_for_the_most_devices_and_a_long_schedule_stays_small(plan):
    devices, stages = 2**20, []
    for at, stage in enumerate(plan.stages):
        first = plan.schedule.submesh_of(at) * devices // 2
        stages.append(stage.model_copy(update={"ranks": range(first, first + devices // 2)}))
    layout = sp.Layout(**plan.layout.pins() | {"microbatches": 4096})
    large = plan.model_copy(
        update={"cluster": plan.cluster.resized(devices // 8, 8), "layout": layout, "stages": stages}
    )
    html = large.model_copy(update={"step_seconds": plan.step_seconds * 1024}).to_html()
    assert len(html.encode()) < 200_000 and "too many to tell apart" in html and "2,048 devices" in html

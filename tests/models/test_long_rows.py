"""Every family with attention matches under padding and packing, and under `cp` where it is offered."""

import inspect

import pytest

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair
from tests.support.families import FAMILIES, left_padded_tokens, packed_tokens, padded_tokens
from tests.support.graphs import squares_in
from tests.support.marks import long

WITHOUT_TOKENS = {"ViT", "ResNet", "nn.Sequential", "U-Net", "DINOv2", "ConvNeXt", "nn.TransformerEncoder", "nn.LSTM"}
WITHOUT_CP = WITHOUT_TOKENS - {"nn.TransformerEncoder", "ViT", "DINOv2"}


def compare(family):
    build, make_batch = FAMILIES[family]
    model, batches = build(), [make_batch()]
    if family not in WITHOUT_TOKENS:
        own = {} if batches[0]["labels"].shape == batches[0]["input_ids"].shape else {"labels": batches[0]["labels"]}
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        kinds = [padded_tokens, left_padded_tokens, *[packed_tokens] * takes_positions]
        batches = [kind() | own for kind in kinds]

    def without_cache():
        model = build()
        if hasattr(model, "config"):
            model.config.use_cache = False
        return model

    try:
        pair = Pair(without_cache, batches[0], Layout(pp=1, cp=2, microbatches=1, zero=1))
    except sp.LayoutError as error:
        assert "mixes the positions" in str(error) or "has no positions" in str(error)
        pair = Pair(without_cache, batches[0], Layout(pp=2, microbatches=1, schedule="gpipe"))
    for batch in batches:
        pair.step(batch)
    graphs = [capture.graph for captures in pair.parallel._runtime.programs._captures.values() for capture in captures]
    return pair.parallel.plan.layout.cp, [name for graph in graphs for name in squares_in(graph)]


@pytest.mark.parametrize("family", [family if family == "Llama" else long(family) for family in FAMILIES])
def test_matches_one_process_without_a_square_of_the_length(ranks, family):
    assert ranks(2).run(compare, family)[0] == (1 if family in WITHOUT_CP else 2, [])

"""Vision-language models, with any number of pictures in a row."""

import pytest
import torch

import stageplan as sp
from stageplan.integrations.pictures import spans_of_pictures
from tests.support import pictures, tiny
from tests.support.compare import Pair, assert_near, assert_same_gradients, counting_captures
from tests.support.marks import long
from tests.support.models import fast_links

LAYOUTS = {
    "dp": sp.Layout(dp=2, zero=3, microbatches=2, recompute="full"),
    "pp": sp.Layout(pp=2, microbatches=4),
    "tp": sp.Layout(tp=2, microbatches=1, split_weights=True),
    "cp": sp.Layout(cp=2, microbatches=2),
}


def three_batches(family, layout):
    pair = Pair(lambda: pictures.build(family), pictures.batch(family), LAYOUTS[layout], cluster=fast_links(2))
    pair.step(pictures.batch(family, (0, 0, 0, 0), seed=2))  # the encoder gets no gradient
    pair.step(pictures.batch(family))
    pair.step(pictures.batch(family, (0, 0, 3), seed=7))
    return [region.name for region in pair.parallel.plan.eager]


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", pictures.CONFIGS)
def test_gradients_match(ranks, family, layout):
    assert ranks(2).run(three_batches, family, layout) == [["model"]] * 2


def with_own_rows(family, counts):
    """Each rank collates its own, so they differ in length, and one may have no `pixel_values` at all."""
    pair = Pair(lambda: pictures.build(family), pictures.batch(family, (2, 2, 2, 2)), LAYOUTS["dp"])
    rows, rank = [pictures.row(family, count, at) for at, count in enumerate(counts)], pair.parallel.data_rank
    with counting_captures() as captures:
        loss = pair.parallel.step(pictures.collated(family, rows[2 * rank : 2 * rank + 2]), local=True)
    (expected := pair.reference(**pictures.collated(family, rows)).loss).backward()
    assert_near(loss, expected.detach(), "the loss")
    assert_same_gradients(pair.parallel, pair.reference)
    return captures.call_count


@pytest.mark.parametrize("family", ["qwen2.5-vl", long("llava"), long("smolvlm")])
def test_a_rank_encodes_its_own_pictures_or_none(ranks, family):
    assert ranks(2).run(with_own_rows, family, (0, 0, 2, 1)) == [0, 0]


@pytest.mark.long
def test_a_model_without_weights_is_planned_from_a_real_batch():
    with torch.device("meta"):
        model = pictures.build("qwen3-vl")
    plan = sp.Planner(model, pictures.batch("qwen3-vl")).search(fast_links(2), LAYOUTS["pp"])
    (region,) = plan.eager
    assert (region.traced_child, region.on_whole_batch) == ("model.language_model", False) and 0 < region.share < 1
    assert "model, up to model.language_model" in str(plan) and "takes pictures or sound" in plan.to_html()


@pytest.mark.long
@pytest.mark.parametrize(("kind", "family"), [("pictures", "gemma3"), ("sound", "nemo_speechlm")])
def test_a_region_may_use_vmap_or_have_layers_that_get_no_backward(ranks, kind, family):
    def run():
        model, batch = tiny.built(kind, family)
        Pair(lambda: model, batch, sp.Layout(dp=2, zero=3, microbatches=1)).step(batch)

    ranks(2).run(run)


def with_a_batch_norm():
    model = pictures.build("llava")
    model.model.multi_modal_projector.norm = torch.nn.BatchNorm1d(4)
    model.model.multi_modal_projector.register_forward_hook(lambda own, _, features: own.norm(features))
    return model


@pytest.mark.long
def test_pictures_that_interact_are_all_encoded_on_every_rank(ranks):
    def run():
        pair = Pair(with_a_batch_norm, batch := pictures.batch("llava"), sp.Layout(dp=2))
        pair.step(batch)
        pair.assert_same_buffers()
        with pytest.raises(sp.InputError, match="Leave out local=True"):
            pair.parallel.step(batch, local=True)
        return pair.parallel.plan.eager[0].on_whole_batch

    assert all(ranks(2).run(run))


def spans(text, **inputs):
    """`text` has a row in each word, and a `p` for each placeholder."""
    ids = torch.tensor([[pictures.PICTURE if letter == "p" else 1 for letter in row] for row in text.split()])
    with torch.device("meta"):
        found = spans_of_pictures(pictures.build("llava"), {"input_ids": ids, **inputs})
    return {name: each if each is None else each.tolist() for name, each in found.items()}


def test_pictures_go_to_the_rows_that_have_their_placeholders():
    three = torch.zeros(3, 3, 8, 8)
    by_picture = [[0, 2], [2, 2], [2, 3]]
    assert spans("pp.ppp ...... p.....", pixel_values=three) == {"pixel_values": by_picture}
    assert spans("pppp.. ...... .pp...", pixel_values=three) == {"pixel_values": by_picture}
    grids = torch.tensor([[1, 2, 2], [1, 2, 4], [1, 4, 4]])
    assert spans("ppp... ...... .pppp.", pixel_values=torch.zeros(28, 24), image_grid_thw=grids) == {
        "pixel_values": [[0, 12], [12, 12], [12, 28]],
        "image_grid_thw": by_picture,
    }
    padded = torch.ones(3, 2, 3, 8, 8) * torch.tensor([1, 0, 1]).view(3, 1, 1, 1, 1)
    assert spans("pp.pp ..... pp...", pixel_values=padded) == {"pixel_values": [[0, 1], [1, 1], [2, 3]]}
    assert spans("ppp. pp..", pixel_values=three) == {"pixel_values": None}


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama4", "blip-2"])
def test_a_loss_that_follows_the_language_model_in_one_forward_is_traced(ranks, family):
    def run():
        model, batch = tiny.built("pictures", family)
        pair = Pair(lambda: model, batch, sp.Layout(pp=2, microbatches=2))
        pair.step(batch)
        pair.evaluate(batch)
        return [region.traced_child for region in pair.parallel.plan.eager]

    assert ranks(2).run(run)[0] == ["language_model"]


@pytest.mark.long
def test_a_piece_without_padding_still_gets_its_mask(ranks):
    def run():
        model, batch = tiny.built("pictures", "gemma4")
        Pair(lambda: model, batch, sp.Layout(microbatches=4)).step(batch)

    ranks(1).run(run)


def with_videos(family, counts):
    """Every row's last picture becomes a video of two frames."""
    rows = [pictures.row(family, count, at) for at, count in enumerate(counts)]
    videos = [(pixels.pop(), grids.pop()) for _, pixels, grids in rows if pixels]
    for ids, _, _ in (row for row in rows if pictures.START in row[0]):
        start = len(ids) - ids[::-1].index(pictures.START)
        end = ids.index(pictures.END, start)
        ids[start:end] = [pictures.VIDEO] * 2 * (end - start)
    batch = pictures.collated(family, rows)
    batch["mm_token_type_ids"] += 2 * (batch["input_ids"] == pictures.VIDEO)
    batch["pixel_values_videos"] = torch.cat([torch.cat([pixels, -pixels]) for pixels, _ in videos])
    batch["video_grid_thw"] = torch.tensor([[2, *grid[1:]] for _, grid in videos])
    return batch | {"second_per_grid_ts": torch.ones(len(videos))}


@pytest.mark.long
@pytest.mark.parametrize("layout", ["dp", "pp"])
def test_videos_beside_pictures(ranks, layout):
    def run():
        pair = Pair(lambda: pictures.build("qwen2.5-vl"), with_videos("qwen2.5-vl", (2, 0, 1, 3)), LAYOUTS[layout])
        pair.step(with_videos("qwen2.5-vl", (2, 0, 1, 3)))
        pair.step(with_videos("qwen2.5-vl", (0, 0, 2, 1)))

    ranks(2).run(run)

"""Tiny vision-language models of transformers, and batches as their processors make them."""

import torch
import transformers as hf

from tests.support.models import roughened

PICTURE, START, END, VIDEO = 90, 91, 92, 93
TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE = TOWER | {"image_size": 8, "patch_size": 2}
QWEN = {"image_token_id": PICTURE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 32}

CONFIGS = {
    "qwen2.5-vl": lambda: hf.Qwen2_5_VLConfig(
        text_config=QWEN_TEXT, vision_config=QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}, **QWEN
    ),
    "qwen3-vl": lambda: hf.Qwen3VLConfig(
        text_config=QWEN_TEXT,
        vision_config=QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        **QWEN,
    ),
    "gemma3": lambda: hf.Gemma3Config(
        text_config=TEXT | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=SQUARE,
        mm_tokens_per_image=4,
        image_token_index=PICTURE,
        boi_token_index=START,
        eoi_token_index=END,
    ),
    "llava": lambda: hf.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=SQUARE | {"model_type": "clip_vision_model", "patch_size": 4},
        image_token_index=PICTURE,
        vision_feature_layer=-1,
    ),
    "smolvlm": lambda: hf.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"}, vision_config=SQUARE, image_token_id=PICTURE, pad_token_id=0
    ),
}


def build(family):
    return roughened(hf.AutoModelForImageTextToText.from_config(CONFIGS[family]()))


def row(family, pictures, seed):
    """Its ids, and its pictures' pixels and grids."""
    generator = torch.Generator().manual_seed(seed)
    ids, pixels, grids = [1], [], []
    for number in range(pictures):
        grid = [1, 2 + 2 * ((seed + number) % 2), 4] if "qwen" in family else [1, 4, 4]
        shape = (grid[1] * grid[2], 24) if "qwen" in family else (1, 3, 8, 8)
        ids += [START, *[PICTURE] * (grid[1] * grid[2] // 4), END]
        pixels.append(torch.randn(shape, generator=generator))
        grids.append(grid)
    return ids + torch.randint(3, PICTURE, (4 + seed % 5,), generator=generator).tolist(), pixels, grids


def collated(family, rows, first_label=1):
    """With a `first_label` of 0 the padding has labels too, so that its positions count."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _, _ in rows], batch_first=True)
    batch = {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where((ids >= first_label) & (ids < PICTURE), -100),
    }
    if family == "gemma3" or "qwen" in family:
        batch["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == PICTURE).long()
    if pixels := [each for _, own, _ in rows for each in own]:
        batch["pixel_values"] = torch.cat(pixels)
    if pixels and family == "smolvlm":
        of_rows = [torch.cat(own) if own else torch.zeros(0, 3, 8, 8) for _, own, _ in rows]
        batch["pixel_values"] = torch.nn.utils.rnn.pad_sequence(of_rows, batch_first=True)
    if pixels and "qwen" in family:
        batch["image_grid_thw"] = torch.tensor([grid for _, _, own in rows for grid in own])
    return batch


def batch(family, pictures=(2, 0, 1, 1), seed=0):
    """`pictures` has the number in each row."""
    return collated(family, [row(family, count, seed + at) for at, count in enumerate(pictures)], first_label=0)

"""Builds any family of transformers in a tiny size, with a batch that has its pictures or sound.

Widths, depths and vocabularies shrink by the names of their settings. Patches and strides stay, so that the family's
own processor fits.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import re

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto import modeling_auto
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

VOCABULARY, ORDINARY, WIDTH, MOST_PARAMETERS, ROWS = 128, 64, 32, 30e6, 4
KINDS = {
    "causal": ["CAUSAL_LM"],
    "pictures": ["IMAGE_TEXT_TO_TEXT"],
    "sound": ["SPEECH_SEQ_2_SEQ", "CTC", "MULTIMODAL_LM"],
}
_SIZES = {
    r"patch_embed_hidden_size|index_topk|acoustic_tokenizer_chunk_size": math.inf,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(.*_)?(kv|key_value|query_groups?)(_heads?)?|multi_query_group_num": 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 4,
    r"(.*_)?(n_?heads?|num_heads|attention_heads|key_heads|value_heads|heads)": 2,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"attention_head_dim": WIDTH,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|d_kv|kv_channels|headdim)": 16,
    r"(.*_)?(lora_rank|state_size|d_state|dt_rank|chunk_size|sliding_window|hidden_size_per_layer_input)": 8,
    r"(.*_)?(intermediate_(size|dim)|ffn_hidden_size|ffn?_dim|d_?ff|[nd]_inner|mlp_dim)(_mlp)?": 48,
    r"(.*_)?(hidden_(size|dim)|embed(ding)?_(size|dim)|emb_dim|d_model|n_embd|projection_dim)": WIDTH,
    r"dim|width|output_dim|word_embed_proj_dim|(.*_)?(output_channels|proj_dim|cross_attention_dim)": WIDTH,
    r"(.*_)?(experts_per_tok(en)?|top_k|topk|moe_k|top_k_experts|n_groups?|num_expert_group)": 2,
    r"topk_group|(.*_)?shared_experts?|first_k_dense_replace|num_dense_layers": 1,
    r"(.*_)?(experts|zero_expert_num)": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers|(num_)?mtp_(num_)?(hidden_)?layers": 0,
}
_OWN = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "falcon_h1": {"mamba_d_head": 16},
    "mamba2": {"num_heads": 4},
    "zamba2": {"mamba_headdim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "gemma3": {"mm_tokens_per_image": 4},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
    "qwen2_audio": {"ignore_index": -100},
    "gemma4": {"vision_config": {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1}},
    "llama4": {
        "vision_config": {
            "intermediate_size": 128,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
            "vision_output_dim": 32,
        }
    },
    **{name: {"vision_config": {"image_size": 128, "patch_size": 16}} for name in ("idefics3", "smolvlm")},
    **{name: {"vocab_size": 32} for name in ("wav2vec2-bert", "wav2vec2-conformer")},
}
"""What no rule gives."""
_DEPTH = re.compile(r"(.*_)?(n_layers?|num_layers|hidden_layers|encoder_layers|decoder_layers|depth|layers)")
_RANDOM = re.compile("drop|jitter|mask_time_prob|mask_feature_prob|noise")


class NotTiny(Exception):
    """Its argument has the error of each way that was tried."""


def families():
    """Each kind's, by name, with the name of the class."""
    found = {}
    for kind, tasks in KINDS.items():
        for task in tasks:
            for family, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
                if task != "MULTIMODAL_LM" or ("pictures", family) not in found:
                    found.setdefault((kind, family), name)
    return found


def _shrunk(settings, tokens):
    """`tokens` gains a small id for each large one."""
    depths = [size for name, size in settings.items() if _DEPTH.fullmatch(name) and type(size) is int and size > 2]
    by_layer = [each for each in settings.values() if type(each) is list and len(each) in depths]
    kinds = [repr(each) for each in zip(*(each for each in by_layer if len(set(map(repr, each))) < 5))]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:5]  # a layer of each kind

    def shrunk(name, item):
        if name == "per_layer_config" and item:
            return {
                at: _shrunk(own, tokens) for at, n in enumerate(kept) if (own := item.get(n) or item.get(f"{n:02}"))
            }
        if name == "image_size" and type(item) is int and type(patch := settings.get("patch_size")) is int:
            return min(item, 8 * patch)
        if isinstance(item, dict):
            return _shrunk(item, tokens) if all(type(key) is str for key in item) else item
        if re.search("token_(id|index)s?$|^pad_index$", name) and item is not None:
            small = [n if n < 4 else tokens.setdefault(n, ORDINARY + len(tokens)) for n in np.ravel(item).tolist()]
            return small if type(item) is list else small[0]
        if name == "mrope_section":
            return [4, 2, 2] if len(item) == 3 else [8 // len(item)] * len(item)
        if type(item) is list and any(item is each for each in by_layer):
            return [item[at] for at in kept]
        if type(item) is list and re.search("indexe?s$|indices$|layer_ids|_layers?$", name):
            return sorted({min(n, len(kept) - 1) for n in item}) if all(type(n) is int for n in item) else item
        if type(item) is list and re.search("conv_dim|hidden_sizes|embed_dims?$", name):
            return [WIDTH] * len(item)
        if type(item) is float and _RANDOM.search(name):
            return 0.0
        if type(item) is not int:
            return False if name == "use_cache" else item
        if _DEPTH.fullmatch(name) and item in depths and not re.search("shared|dense|predict|mtp", name):
            return len(kept)
        return next((min(size, item) for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), item)

    return {name: shrunk(name, item) for name, item in settings.items()}


def _configs(family):
    """Some settings follow from others, and come out right only if they are left out."""
    kind = transformers.CONFIG_MAPPING[family]
    try:
        settings = _shrunk(kind().to_dict(), {})
    except Exception as error:
        raise NotTiny([error]) from error
    for name, item in _OWN.get(family, {}).items():
        settings[name] = (settings.get(name) or {}) | item if isinstance(item, dict) else item

    def changed(each, change):
        return change({name: changed(x, change) if isinstance(x, dict) else x for name, x in each.items()})

    def filled(each):
        unset = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4, "num_experts": 4}
        unset |= {"head_dim": 16, "pad_token_id": 0, "decoder_start_token_id": 1, "image_token_id": VOCABULARY - 1}
        unset |= {"image_token_index": VOCABULARY - 1, "audio_token_id": VOCABULARY - 2, "n_shared_experts": 1}
        return each | {name: size for name, size in unset.items() if each.get(name, 0) is None}

    def without_derived(each):
        return {name: x for name, x in each.items() if name not in ("head_dim", "qk_head_dim", "per_layer_config")}

    def with_sections(each):
        rope, width = each.get("rope_parameters"), 8 * each.get("partial_rotary_factor", 1)
        if not isinstance(rope, dict) or "vocab_size" not in each:
            return each
        width = int(8 * rope.get("partial_rotary_factor", width / 8))
        return each | {"rope_parameters": rope | {"mrope_section": [width - 2 * (width // 3), *[width // 3] * 2]}}

    for changes in [(filled,), (), (filled, without_derived), (filled, with_sections)]:
        own = settings
        for change in changes:
            own = changed(own, change)
        yield functools.partial(kind.from_dict, own)


def _text(lengths, placeholders=()):
    """Each row's placeholders come before its ordinary tokens."""
    generator = torch.Generator().manual_seed(0)
    rows = [
        torch.tensor([4, *own, *torch.randint(4, 30, (length,), generator=generator).tolist()])
        for length, own in itertools.zip_longest(lengths, placeholders, fillvalue=())
    ]
    ids, mask = (torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (rows, [r * 0 + 1 for r in rows]))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where((mask > 0) & (ids < ORDINARY), -100)}


def _setting(model, *names):
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    return next((x for name in names for config in configs if type(x := getattr(config, name, None)) is int), None)


def _picture_inputs(model):
    """Ways to make them for one picture in each row, the likeliest first."""
    config, random = model.config, np.random.default_rng(0)
    sizes = [(64 + 64 * (at % 2), 128, 3) for at in range(ROWS)]
    pictures = [Image.fromarray(random.integers(256, size=size, dtype=np.uint8)) for size in sizes]
    tower = getattr(config, "vision_config", config)
    side = getattr(tower, "image_size", None) or 224
    square = dict(zip(("height", "width"), (side, side) if type(side) is int else side))

    def processed(given, is_resized):
        kinds = IMAGE_PROCESSOR_MAPPING.get(type(config), {})
        processor = (kinds.get("pil") or transformers.Qwen2VLImageProcessorPil)()
        for name in ("patch_size", "temporal_patch_size"):
            if type(getattr(processor, name, None)) is type(getattr(tower, name, None)) is int:
                setattr(processor, name, getattr(tower, name))
        for name in ("size", "crop_size", "max_image_size") if is_resized else ():
            if (
                own := dict(getattr(processor, name, None) or {})
            ) and "image_grid_thw" not in processor.model_input_names:
                setattr(processor, name, type(getattr(processor, name))(**{key: square.get(key, side) for key in own}))
        return processor(images=given, return_tensors="pt")

    for is_resized, given in itertools.product((True, False), ([[each] for each in pictures], pictures)):
        yield functools.partial(processed, given, is_resized)
    pixels = torch.tensor(random.normal(size=(ROWS, 3, *square.values())), dtype=torch.float32)
    yield lambda: {"pixel_values": pixels}
    yield lambda: {"pixel_values": pixels, "image_sizes": torch.tensor([[*square.values()]] * ROWS)}


def _sound_inputs(model):
    config, random = model.config, np.random.default_rng(0)
    sounds = [random.normal(size=8000 + 1600 * at).astype(np.float32) for at in range(ROWS)]
    for padding in (True, "max_length"):
        settings = {"sampling_rate": 16_000, "return_tensors": "pt", "padding": padding}
        yield lambda settings=settings: FEATURE_EXTRACTOR_MAPPING[type(config)]()(sounds, **settings)
    bins = _setting(model, "num_mel_bins", "input_dim", "feature_size", "input_feat_per_channel") or 80
    for shape in [(bins, 3000), (48, bins)]:
        features = torch.tensor(random.normal(size=(ROWS, *shape)), dtype=torch.float32)
        yield lambda features=features: {"input_features": features}
        for name in ("input_features_mask", "feature_attention_mask"):
            mask = torch.ones(ROWS, shape[shape[0] == bins], dtype=torch.long)
            yield lambda features=features, masks={name: mask}: {"input_features": features, **masks}
    yield lambda: {"input_values": torch.tensor(np.stack([each[:8000] for each in sounds]))}


def _batches(model, kind, make_inputs):
    """Ways to add text to these pictures or sounds."""
    accepted, lengths = inspect.signature(model.forward).parameters, [9, 6, 11, 4]
    text, media = _text(lengths), "image" if kind == "pictures" else "audio"
    if kind == "causal":
        yield text
        return
    given = {name: x for name, x in make_inputs().items() if name in accepted and torch.is_tensor(x)}
    if not given or max(map(torch.numel, given.values())) > MOST_PARAMETERS / 3:
        raise ValueError("The model takes none of the processor's inputs, or they are too large.")
    if "qformer_input_ids" in accepted:
        given["qformer_input_ids"] = text["input_ids"][:, :4]
    if (token := _setting(model, f"{media}_token_id", f"{media}_token_index")) is None:
        yield from (given | {"labels": text["labels"]}, given | text)
        return

    def with_placeholders(counts):
        start = _setting(model, "vision_start_token_id") if kind == "pictures" else None
        batch = given | _text(lengths, [[start or 5, *[token] * count] for count in counts])
        names = [name for name in ("mm_token_type_ids", "token_type_ids") if name in accepted]
        return batch | {name: (batch["input_ids"] == token).long() for name in names[:1]}

    def dealt(total):
        sizes = given["image_grid_thw"].prod(1) if "image_grid_thw" in given else torch.ones(ROWS, dtype=torch.long)
        return (total * sizes // sizes.sum()).tolist()

    with contextlib.suppress(Exception), torch.no_grad():
        function = next(filter(None, (getattr(each, f"get_{media}_features", None) for each in model.modules())))
        features = function(**{name: x for name, x in given.items() if name in inspect.signature(function).parameters})
        counts = [each.numel() // each.shape[-1] for each in getattr(features, "pooler_output", features)]
        yield with_placeholders(counts if len(counts) == ROWS else dealt(sum(counts)))
    try:
        with torch.no_grad():
            model(**(batch := with_placeholders([_setting(model, "num_query_tokens") or 2] * ROWS)))
    except ValueError as error:  # which says how many it wants
        count = re.search(r"features:? (\d+)", str(error))
        batch = with_placeholders(dealt(int(count[1])) if count else [2] * ROWS)
    yield batch


def _trains(model, batch, errors):
    """Twice alike, and with a loss that depends on the pictures or the sound. If not, `errors` gains the reason."""
    try:
        losses = [copy.deepcopy(model)(**batch).loss for _ in range(2)]
        losses[0].backward()
        assert losses[0].isfinite() and torch.allclose(*losses), "Its loss is not finite, or is random."
        others = {name: each.flip(-1) for name, each in batch.items() if each.is_floating_point()}
        assert not others or copy.deepcopy(model)(**batch | others).loss != losses[0], "It ignores some inputs."
    except Exception as error:
        errors.append(error)
        return False
    return True


def built(kind, family):
    """The model and its batch. Raises if one process cannot train it in any way that is tried."""
    errors, cls = [], getattr(transformers, families()[kind, family])
    for make_config in _configs(family):
        try:
            config = make_config()
            config = config if kind != "causal" or isinstance(config, cls.config_class) else config.get_text_config()
            with torch.device("meta"):
                if (count := sum(each.numel() for each in cls(config).parameters())) > MOST_PARAMETERS:
                    raise MemoryError(f"It still has {count:,} parameters.")
            torch.manual_seed(0)
            model = cls(config).float().train()
        except Exception as error:
            errors.append(error)
            continue
        with torch.no_grad():  # zeros and ones would hide faults
            for parameter in model.parameters():
                parameter.nan_to_num_(0, 0, 0).add_(0.02 * torch.randn_like(parameter))
        for make_inputs in {"pictures": _picture_inputs, "sound": _sound_inputs}.get(kind, lambda _: [None])(model):
            try:
                for batch in list(_batches(model, kind, make_inputs)):
                    if _trains(model, batch, errors):
                        return model, batch
            except Exception as error:
                errors.append(error)
    raise NotTiny(errors)

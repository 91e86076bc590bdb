"""Whole steps of a model that other libraries parallelise over two ranks."""

import tempfile

import torch.distributed as dist
from support.measuring import trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig


def with_dtensor(llama, ids):
    """Megatron's split, with the embedding and the loss split over the vocabulary."""
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    styles |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    styles["lm_head"] = ColwiseParallel(use_local_output=False)
    model = parallelize_module(llama, init_device_mesh("cpu", (2,)), styles)
    next_ids = functional.pad(ids[:, 1:], [0, 1], value=-100)

    def step():
        with loss_parallel():
            loss = functional.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), next_ids.flatten())
            loss.backward()
        return loss.detach().to_local()

    return trainer(model, step)


def by_hand(model, rows):
    def step():
        loss = model(**rows, use_cache=False).loss
        loss.backward()
        return loss.detach()

    return trainer(model.train(), step)


def with_transformers(model, rows, **sizes):
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(folders := [folder])
        model.save_pretrained(folders[0])  # only rank 0 writes
        dist.barrier()
        loaded = AutoModelForCausalLM.from_pretrained(folders[0], distributed_config=DistributedConfig(**sizes))
        dist.barrier()
    return by_hand(loaded, rows)

"""Imported once by the server that ranks are forked from, so that each starts in a moment."""

import gc

import bitsandbytes  # noqa: F401
import peft  # noqa: F401
import torch
import torch.distributed.tensor.debug
import transformers

import stageplan as sp
import tests.support.compare
import tests.support.ranks  # noqa: F401
from tests.support.models import gpt2, llama, tokens

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
# A first capture imports and caches much. A search would run a backward, after which CUDA builds refuse to fork.
for build in (llama, gpt2):
    sp.Planner(build(1), tokens())
assert sp.parallelize and sp.auto_parallel and transformers.Trainer  # these are imported when first used
torch.optim.AdamW([torch.zeros(1)])
gc.freeze()

"""Imported once by the server that ranks are forked from, so that each starts in a moment."""

import gc

import peft  # noqa: F401
import torch
import transformers

import stageplan as sp
import tests.support.compare
import tests.support.ranks  # noqa: F401
from tests.support.models import gpt2, llama, tokens

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
for build in (llama, gpt2):  # a first capture and a first search import and cache much
    sp.Planner(build(1), tokens()).search(sp.Cluster.preset("cpu", 1, 1), sp.Layout(microbatches=1))
assert sp.parallelize and sp.auto_parallel  # these are imported when first used
torch.optim.AdamW([torch.zeros(1)])
gc.freeze()

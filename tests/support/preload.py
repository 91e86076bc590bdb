"""Imported once by the server that ranks are forked from, so that each starts in a moment."""

import gc

import torch
import transformers

import stageplan as sp
from tests.support.families import FAMILIES

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
for build, batch in (FAMILIES["Llama"], FAMILIES["GPT-2"]):
    sp.Planner(build(), batch())  # a first capture imports and caches much
assert sp.parallelize and sp.auto_parallel  # these are imported when first used
torch.optim.AdamW([torch.zeros(1)])
gc.freeze()

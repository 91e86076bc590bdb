"""Imported once by the server that ranks are forked from, so that each starts in a moment."""

import gc

import torch
import transformers

import stageplan  # noqa: F401

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
MODELS = (transformers.LlamaForCausalLM, transformers.GPT2LMHeadModel)
torch.export.export(torch.nn.Linear(2, 2), (torch.zeros(2, 2),))  # export imports much on first use
gc.freeze()

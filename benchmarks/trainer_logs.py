"""Compares the logs of 20 updates of Trainer and SFTTrainer on two CPU ranks with the stock class's in one process.

    make bench NAME=trainer-logs [ONLY=SFTTrainer]

The model is DistilGPT2 without dropout, and the text is Python's own documentation.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import stageplan as sp

MODEL, UPDATES, ROWS, TARGET = "distilbert/distilgpt2", 20, 4, 1e-3
LAYOUTS = {
    "pipeline": sp.Layout(pp=2, microbatches=2),
    "ZeRO-3": sp.Layout(pp=1, dp=2, zero=3),
    "tp": sp.Layout(pp=1, tp=2, split_weights=True),
}


def train(kind: str, layout: str, folder: str) -> None:
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    texts = sorted(
        {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n") if len(each) > 50}
    )
    settings = {"per_device_train_batch_size": ROWS // int(os.environ.get("WORLD_SIZE", 1)), "max_steps": UPDATES}
    settings |= {"gradient_accumulation_steps": 2, "weight_decay": 0.1, "warmup_steps": 3, "logging_steps": 1}
    settings |= {"output_dir": folder, "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    if kind == "Trainer":
        cls, arguments = transformers.Trainer, transformers.TrainingArguments(**settings)
        given = {"train_dataset": [tokenizer(text, truncation=True, max_length=48) for text in texts]}
        given |= {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    else:
        cls, arguments = trl.SFTTrainer, trl.SFTConfig(packing=True, max_length=48, **settings)
        given = {"train_dataset": datasets.Dataset.from_dict({"text": texts}), "processing_class": tokenizer}
    trainer = (sp.trainer(cls, layout=LAYOUTS[layout]) if layout in LAYOUTS else cls)(model, arguments, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_state()


def logs(kind: str, layout: str) -> list[dict[str, float]]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *(launcher if layout in LAYOUTS else []), __file__, kind, layout, folder]
        subprocess.run(command, check=True)
        return json.loads(Path(folder, "trainer_state.json").read_bytes())["log_history"][:UPDATES]


if sys.argv[2:]:
    train(*sys.argv[1:])
    sys.exit()
worst = 0.0
for kind in sys.argv[1:] or ("Trainer", "SFTTrainer"):
    expected = logs(kind, "one process")
    for layout in LAYOUTS:
        pairs = list(zip(logs(kind, layout), expected, strict=True))
        names = [name for name in ("loss", "grad_norm", "entropy", "mean_token_accuracy") if name in expected[0]]
        errors = {name: max(abs(ours[name] - theirs[name]) for ours, theirs in pairs) for name in names}
        print(f"{kind}, {layout}:", *(f"{name} within {error:.1e}" for name, error in errors.items()), flush=True)
        worst = max(worst, errors["loss"], errors["grad_norm"])
print(f"The worst absolute difference of a loss or a norm is {worst:.1e} (target {TARGET})")
sys.exit(worst > TARGET)

"""The training script that `stageplan plan` prints, and the torchrun line that starts it.

It runs as it is printed, and each place that the user should change is marked `EDIT`. Names and paths go in by `repr`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from stageplan.plan.offload import offloads_state
from stageplan.plan.plan import Plan


@dataclass(frozen=True)
class Code:
    """A part of the script, as lines of Python."""

    body: str
    imports: Sequence[str] = ()
    settings: Sequence[str] = ()
    arguments: Mapping[str, str] = field(default_factory=dict)
    """For `parallelize`."""
    ending: str = ""


class Column(NamedTuple):
    """An input of a Hugging Face model."""

    shape: tuple[int, ...]
    classes: int | None = None
    """How many values an id or a label can take. None for floats."""


_LESS_FRAGMENTATION = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "adamw-8bit": "bitsandbytes.optim.AdamW8bit",
    "adafactor": "torch.optim.Adafactor",
    "muon": "torch.optim.SGD",  # torch's Muon takes only matrices
    "sgd": "torch.optim.SGD",
}

_SCRIPT = """\
{imports}

{settings}
STEPS, LEARNING_RATE = 10, 1e-4  # EDIT
OUTPUT = "trained"  # EDIT: the folder for the trained model

{model}


{data}


parallel = sp.parallelize(
    model,
{arguments}
)
optimizer = {optimizer}(parallel.parameters(), lr=LEARNING_RATE{fused}){remark}
for {batch} in itertools.islice(batches(), STEPS):
    loss = parallel.step({batch})
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(f"loss {{loss:.3f}}", flush=True)
parallel.save_pretrained(OUTPUT){ending}"""

_COPIED_CONFIG = """\
with tempfile.TemporaryDirectory() as folder:  # transformers takes only UTF-8 without a byte order mark
    Path(folder, "config.json").write_text(json.dumps(json.loads(Path({path!r}).read_bytes())))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)"""

_LORA = """\
model = peft.get_peft_model(model, peft.LoraConfig(r={rank}, target_modules="all-linear"))


def start_adapters(module):  # which the weights lack
    if isinstance(module, peft.tuners.lora.LoraLayer):
        module.reset_lora_parameters("default", True)"""

_CAST = """\
for parameter in filter(torch.is_floating_point, model.parameters()):
    parameter.data = parameter.data.to({dtype})"""

_TEXT = """\
text = Path(TEXT).read_text("utf-8-sig") if TEXT else "\\n".join(topics.values())
tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER) if TOKENIZER else None
tokens = tokenizer(text, verbose=False).input_ids if tokenizer else {byte_tokens}
if len(tokens) < {length}:
    raise SystemExit(f"The text has {{len(tokens)}} tokens, and a row needs {length}.")
rows = torch.tensor(tokens).unfold(0, {length}, {length})


def batches():
    # EDIT: for other data than one text, yield your own batches. Every rank must yield the same ones.
    order = torch.Generator().manual_seed(0)
    while True:
        ids = rows[torch.randint(len(rows), ({rows},), generator=order)]
        yield {{"input_ids": ids, "labels": {labels}}}  # {remark}"""

_RANDOM = """\
def batches():
    # EDIT: yield your own batches, the same on every rank. These random ones only show that the job runs.
    generator = torch.Generator().manual_seed(0)
    while True:
        yield {{
{columns}
        }}"""

_EXAMPLE = """\
def batches():
    # EDIT: yield your own batches, the same on every rank. This repeats the example, to show that the job runs.
    while True:
        yield {batch}"""


def config_from(name: str) -> Code:
    return Code(f"config = transformers.AutoConfig.from_pretrained({name!r}, trust_remote_code=False)")


def config_from_a_copy(path: str) -> Code:
    return Code(_COPIED_CONFIG.format(path=path), ["import json", "import tempfile", "from pathlib import Path"])


def model_from_config(config: Code, kind: str, weights: str | None) -> Code:
    build = f'with torch.device("meta"):  # no rank builds the whole model\n    model = transformers.{kind}(config)'
    return Code(
        f"{config.body}\nconfig.name_or_path = WEIGHTS or ''  # what an adapter names as its base\n{build}",
        [*config.imports, "import transformers"],
        [f"WEIGHTS = {weights!r}  # EDIT: a Hugging Face name or folder. None starts from random weights."],
        {"weights": "WEIGHTS"},
    )


def model_from_function(module: str, function: str, has_options: bool, options: Sequence[str]) -> Code:
    return Code(
        f"model, example{', options' if has_options else ''} = {function}()",
        [f"from {module} import {function}"],
        ["WEIGHTS = None  # EDIT: for a model on the meta device, a safetensors file or folder to start from"],
        {"inputs": "example", **{name: f"options[{name!r}]" for name in options}, "weights": "WEIGHTS"},
    )


def with_lora(model: Code, rank: int, dtype: object) -> Code:
    return replace(
        model,
        body="\n".join([model.body, *[_CAST.format(dtype=dtype)] * bool(dtype), _LORA.format(rank=rank)]),
        imports=[*model.imports, "import peft"],
        arguments={**model.arguments, "init_fn": "start_adapters if WEIGHTS else None"},
    )


def text_data(rows: int, length: int, tokenizer: str | None, vocabulary: int, model_shifts: bool) -> Code:
    """For a model that predicts the next token."""
    byte_tokens = "list(text.encode())" if vocabulary >= 256 else f"[byte % {vocabulary} for byte in text.encode()]"
    labels = "ids" if model_shifts else "torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)"
    remark = f"this model {'shifts' if model_shifts else 'does not shift'} the labels"
    return Code(
        _TEXT.format(rows=rows, length=length, byte_tokens=byte_tokens, labels=labels, remark=remark),
        ["from pathlib import Path", "from pydoc_data.topics import topics"],
        [
            f"TOKENIZER = {tokenizer!r}  # EDIT: a Hugging Face name or folder. None makes each byte a token.",
            "TEXT = None  # EDIT: the path of your text file. None takes Python's own documentation, as a trial.",
        ],
        {"inputs": "next(batches())"},
        "\nif tokenizer and torch.distributed.get_rank() == 0:\n    tokenizer.save_pretrained(OUTPUT)",
    )


def random_data(columns: Mapping[str, Column]) -> Code:
    def draw(column: Column) -> str:
        call = f"randint({column.classes}, " if column.classes else "rand("
        return f"torch.{call}{column.shape}, generator=generator)"

    lines = "\n".join(f"            {name!r}: {draw(column)}," for name, column in columns.items())
    return Code(_RANDOM.format(columns=lines), arguments={"inputs": "next(batches())"})


def example_data(has_target: bool) -> Code:
    return Code(_EXAMPLE.format(batch="example, options['target']" if has_target else "example"))


def usage(plan: Plan, model: Code, data: Code, saved: Path | None) -> str:
    """A plan that was not saved is given by its pins."""
    chosen = {"plan": repr(str(saved.expanduser()))} if saved else _pins(plan)
    arguments = {**data.arguments, **model.arguments, **chosen}
    imports = {*model.imports, *data.imports, "import itertools", "import torch", "import stageplan as sp"}
    optimizer = _OPTIMIZERS[plan.subject.optimizer]
    imports.add(f"import {optimizer.partition('.')[0]}")
    script = _SCRIPT.format(
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        settings="\n".join([*model.settings, *data.settings]),
        model=model.body,
        optimizer=optimizer,
        fused=", fused=True" if plan.subject.optimizer == "adamw" and _updates_on_host(plan) else "",
        remark="  # EDIT: give the matrices to torch.optim.Muon" if plan.subject.optimizer == "muon" else "",
        data=data.body,
        arguments="\n".join(f"    {name}={value}," for name, value in arguments.items()),
        batch="batch, target" if "target" in arguments else "batch",
        ending=data.ending,
    )
    hint = "" if saved else " With -o plan.json, it would load the plan and not search again."
    return f"\nSave this as train.py.{hint}\n\n{script}\n\n{_launch(plan)}"


def _updates_on_host(plan: Plan) -> bool:
    return plan.cluster.device.kind == "gpu" and offloads_state(plan.layout.offload)


def _launch(plan: Plan) -> str:
    nodes, count = plan.cluster.nodes, plan.cluster.devices_per_node
    ranks = f"--nproc-per-node {count} train.py"
    setting = f"{_LESS_FRAGMENTATION} " if plan.cluster.device.kind == "gpu" else ""
    if _updates_on_host(plan):  # torchrun would leave each rank one thread
        cores = f"$((($(nproc) + {count - 1}) / {count}))" if count > 1 else "$(nproc)"
        setting += f"OMP_NUM_THREADS={cores} "
    if nodes == 1:
        return f"Run it:\n\n{setting}torchrun --standalone {ranks}"
    return (
        "Run it on every node, with the first node's address for HOST:\n\n"
        f"{setting}torchrun --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29500 {ranks}"
    )


def _pins(plan: Plan) -> dict[str, str]:
    precision, pins = plan.subject.precision, {"layout": f"sp.{plan.layout!r}"}
    if precision:
        fields = (f"{name}={f'torch.{v}' if isinstance(v, str) else v}" for name, v in precision if v is not None)
        pins["mp_policy"] = f"torch.distributed.fsdp.MixedPrecisionPolicy({', '.join(fields)})"
    pins |= {"quantize": "'nf4'"} if plan.subject.quantised else {}
    pins |= {"optimizer": repr(plan.subject.optimizer)} if plan.subject.optimizer != "adamw" else {}
    return pins | ({"compile": "True"} if plan.subject.compile else {})

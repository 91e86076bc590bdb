"""Damaged, foreign and mixed-up files are refused, and an error never costs the trained weights."""

import errno
import io
import os
import pickle
import resource
import shutil
import signal
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import stageplan as sp
from stageplan import Layout
from stageplan.weights.storage import read_metadata
from tests.formats import resume
from tests.support.compare import Pair, assert_near
from tests.support.families import FAMILIES
from tests.support.marks import long
from tests.support.models import Calling, Layer, gpt2, llama, mlp, randn, tokens

X, DATA = randn(4, 64), Layout(dp=2, microbatches=1, zero=3)
RELEASED = Path(resume.__file__).with_name("release-6a7c203")


def wide():
    return Pair(lambda: mlp(2, 64), X, DATA, loss_fn=lambda output, _: output.square().mean())


def on_first_rank(work):
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def overwrite(path, contents):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(contents)


def test_damage_to_any_file_is_refused_with_its_name_and_changes_nothing(ranks, tmp_path):
    def case():
        pair = wide()
        pair.parallel.save_checkpoint(good := tmp_path / "good")
        pair.step(X)
        for model in (pair.parallel, pair.reference):
            torch.optim.SGD(model.parameters(), 0.1).step()
        files = sorted(path.relative_to(good) for path in good.rglob("*") if path.is_file())
        assert len(files) == 5
        for number, name in enumerate(files):
            folder, zeros = tmp_path / str(number), bytes(4096) if name.suffix == ".distcp" else b"??"
            on_first_rank(lambda f=folder, n=name, z=zeros: overwrite(shutil.copytree(good, f) / n, z))
            with pytest.raises(sp.InputError, match=rf"{name.name} is damaged"):
                pair.parallel.load_checkpoint(folder)
        pair.assert_same_weights()

    ranks(2).run(case)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_released_checkpoint_without_checksums_runs_no_code_and_shows_damage(ranks, tmp_path):
    def changed(name, pattern, change):
        on_first_rank(lambda: change(min(shutil.copytree(RELEASED / "checkpoint", tmp_path / name).glob(pattern))))
        return tmp_path / name

    def zero_a_tensor(path):
        contents = path.read_bytes()
        item = next(
            each for each in read_metadata(path.parent).storage_data.values() if each.relative_path == path.name
        )
        values = torch.load(io.BytesIO(contents[item.offset :][: item.length])).numpy().tobytes()
        path.write_bytes(contents.replace(values, bytes(len(values))))

    def case():
        parallel = sp.parallelize(resume.Model(), resume.batch(0), layout=DATA)
        trap = Touching(tmp_path / "ran")
        faults = {
            r"refers to \w+\.mkdir": changed("a", "*/.metadata", lambda path: path.write_bytes(pickle.dumps(trap))),
            r"extra\.pt": changed("b", "*/extra.pt", lambda path: torch.save(trap, path)),
            r"__0_0\.distcp is damaged": changed("c", "*/*.distcp", zero_a_tensor),
        }
        for message, folder in faults.items():
            with pytest.raises(sp.InputError, match=message):
                parallel.load_checkpoint(folder)

    ranks(2).run(case)
    assert not (tmp_path / "ran").exists()


def test_ranks_must_load_the_same_checkpoint_but_may_have_copies_of_it(ranks, tmp_path):
    def case():
        parallel = wide().parallel
        for number in range(2):
            parallel.save_checkpoint(tmp_path / str(number), extra=number)
        with pytest.raises(sp.InputError, match=r"rank 1 finds another checkpoint in .*1\."):
            parallel.load_checkpoint(tmp_path / str(dist.get_rank()))
        own = shutil.copytree(tmp_path / "1", tmp_path / f"copy-{dist.get_rank()}")
        assert parallel.load_checkpoint(own) == 1

    ranks(2).run(case)


def test_a_bad_argument_on_any_rank_is_an_error_after_which_the_job_goes_on(ranks, tmp_path):
    def case():
        pair, is_second = wide(), dist.get_rank() == 1
        parallel = pair.parallel
        faults = {
            "max_norm must be a number, not None": lambda: parallel.clip_grad_norm_(None),
            "norm_type must be a number": lambda: parallel.clip_grad_norm_(1.0, "two" if is_second else 2),
            r"Rank 0 called clip_grad_norm_\(1\.0.*rank 1 called .*2\.0": lambda: parallel.clip_grad_norm_(
                1 + is_second
            ),
            r"Rank 0 called step.*rank 1 called evaluate": lambda: (parallel.evaluate if is_second else parallel.step)(
                X
            ),
            r"Rank 0 called full_state_dict": lambda: parallel.step(X) if is_second else parallel.full_state_dict(),
            "scale must be a number": lambda: parallel.step(X, scale=None if is_second else 1),
            "folder must be str or PathLike, not NoneType": lambda: parallel.save_checkpoint(None),
            "optimizer": lambda: parallel.save_checkpoint(tmp_path, {"step": 1}),
            "rank 1 called save_pretrained": lambda: parallel.save_pretrained(tmp_path, shard_bytes=1 + is_second),
            "shard_bytes must be": lambda: parallel.save_pretrained(tmp_path, shard_bytes="2GB"),
            "There is no folder": lambda: parallel.load_checkpoint(tmp_path / "absent"),
        }
        for message, call in faults.items():
            with pytest.raises(sp.InputError, match=message):
                call()
            pair.step(X)

    ranks(2).run(case)


@pytest.mark.long
def test_the_weights_can_be_saved_after_a_step_has_failed(ranks, tmp_path):
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if dist.get_rank() == 1 and (tmp_path / "armed").exists():
                raise MemoryError
            return gradient

    def build():
        return Calling(lambda m, x: m.last(Failing.apply(m.first(x))).mean(), first=Layer(64), last=Layer(64))

    def case():
        pair = Pair(build, X, DATA, timeout=4)
        pair.step(X)
        on_first_rank((tmp_path / "armed").touch)
        with pytest.raises(sp.RankFailure, match=r"Rank 1 .* MemoryError"):
            pair.parallel.step(X)
        with pytest.raises(sp.RankFailure, match="they can still save"):
            pair.parallel.evaluate(X)
        pair.parallel.save_checkpoint(tmp_path / "checkpoint")
        return pair.parallel.full_state_dict(), dict(pair.reference.state_dict())

    torch.testing.assert_close(*ranks(2).run(case)[0], rtol=0, atol=0)
    assert (tmp_path / "checkpoint" / "checkpoint.json").exists()
    ranks(2).close()


def test_saving_from_a_signal_handler_in_a_step_or_an_update_is_refused_at_once(ranks, tmp_path):
    class Signalling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if type(gradient) is torch.Tensor and not gradient.is_meta:
                signal.raise_signal(signal.SIGUSR1)
            return gradient

    def case():
        def save(*_):
            with pytest.raises(sp.StageplanError) as caught:
                parallel.save_checkpoint(tmp_path)
            refusals.append(str(caught.value))

        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        model, refusals = Calling(lambda m, x: Signalling.apply(m.layer(x)).mean(), layer=Layer(64)), []
        parallel = sp.parallelize(model, X, layout=DATA)
        signal.signal(signal.SIGUSR1, save)
        parallel.step(X)
        torch.optim.SGD(parallel.parameters(), 0.1).step(lambda: signal.raise_signal(signal.SIGUSR1))
        in_step, in_update = refusals
        assert "in the middle of step" in in_step and "in the middle of the optimizer's step" in in_update
        parallel.save_checkpoint(tmp_path)

    ranks(2).run(case)


def test_a_full_disk_leaves_an_earlier_cluster_file_or_plan(tmp_path):
    cluster = sp.Cluster.preset("cpu")
    plan = sp.Plan.load(RELEASED / "plan.json")
    for item, path in ((cluster, tmp_path / "cluster.toml"), (plan, tmp_path / "plan.json")):
        path.write_text("earlier")
        full = mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        with full, pytest.raises(sp.InputError, match="the disk is full"):
            item.save(path)
        assert path.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_write_that_fails_within_a_tensor_names_the_systems_cause(ranks, tmp_path):
    def case():
        parallel, limits = wide().parallel, resource.getrlimit(resource.RLIMIT_FSIZE)
        parallel.save_checkpoint(tmp_path, extra=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            for save in (parallel.save_checkpoint, parallel.save_pretrained):
                with pytest.raises(sp.InputError, match=os.strerror(errno.EFBIG)):
                    save(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert parallel.load_checkpoint(tmp_path) == 1

    ranks(2).run(case)


def test_an_export_keeps_its_weights_when_transformers_rejects_the_generation_config(ranks, tmp_path):
    def case():
        pair = Pair(lambda: llama(1), tokens(), DATA)
        pair.model.generation_config.update(temperature=0.6)
        vars(pair.model.generation_config).update(do_sample=False, temperature=0.6)
        with pytest.raises(sp.InputError, match=r"The weights are in .*generation_config could not be saved"):
            pair.parallel.save_pretrained(tmp_path)
        return pair.step(tokens())

    loss = ranks(2).run(case)[0]
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**tokens()).loss.detach(), loss, "the loss")


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    text = transformers.LlamaConfig(vocab_size=96, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=95)
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("build", [long(FAMILIES["Qwen3-MoE"][0]), llava], ids=["Qwen3-MoE", "LLaVA"])
def test_an_export_has_the_keys_and_the_mode_of_transformers_own(ranks, tmp_path, build):
    (model := build()).save_pretrained(tmp_path / "theirs")

    def case():
        before = os.umask(0o027)
        parallel = sp.parallelize(model, tokens(vocabulary=16), layout=Layout(dp=1, microbatches=1))
        parallel.save_pretrained(tmp_path / "ours", shard_bytes=4000)
        os.umask(before)

    ranks(1).run(case)
    files = list((tmp_path / "ours").glob("*.safetensors"))
    ours = {key: tensor for path in files for key, tensor in load_file(path).items()}
    torch.testing.assert_close(ours, load_file(tmp_path / "theirs" / "model.safetensors"), rtol=0, atol=0)
    assert len(files) > 1 and {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_weights_that_cannot_be_what_the_model_needs_are_refused_by_their_cause(ranks, tmp_path):
    gpt2(1, tie_word_embeddings=False).save_pretrained(tmp_path / "untied")
    (tmp_path / "pointer").mkdir()
    (tmp_path / "pointer" / "model.safetensors").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"
    )

    def case():
        for name, message in {
            "untied": "ties lm_head.weight to .*tie_word_embeddings=False",
            "pointer": "git lfs pull",
            "absent": "[Tt]here is no",
        }.items():
            with torch.device("meta"):
                model = gpt2(1)
            with pytest.raises(sp.InputError, match=message) as caught:
                sp.parallelize(model, tokens(), weights=tmp_path / name)
            assert len(str(caught.value).splitlines()) == 1

    ranks(1).run(case)

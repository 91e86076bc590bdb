from importlib import resources
from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan.cluster.cluster import preset_names
from stageplan.cluster.detect import preset_for
from stageplan.cost.collectives import Group, stride_between
from stageplan.regions.attention import fused
from stageplan.regions.experts import products
from tests.support.models import llama, tokens

H100, CPU = ((resources.files("stageplan.cluster") / "presets" / f"{n}.toml").read_text() for n in ("h100-sxm", "cpu"))


@pytest.mark.parametrize("name", preset_names())
def test_presets(name):
    cluster = sp.Cluster.preset(name.upper(), nodes=3, devices_per_node=4, memory_gib=10, inter_node_gbit=25)
    assert (cluster.name, cluster.devices, cluster.device.memory_gib, cluster.inter_node.gbit_per_node) == (
        name,
        12,
        10,
        25,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "h1000"}, "one of: .*h100-sxm"),
        ({"nodes": 0}, "nodes"),
        ({"memory_gib": -1}, "device.memory_gib"),
        ({"nodes": 10**6}, "limit"),
    ],
)
def test_bad_presets_name_the_field(arguments, message):
    with pytest.raises(sp.InputError, match=message):
        sp.Cluster.preset(**{"name": "cpu"} | arguments)


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "cluster.toml").write_text(H100, "utf-8-sig", newline="\r\n")
    assert sp.Cluster.load(tmp_path / "cluster.toml") == sp.Cluster.preset("h100-sxm")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_gib = 80", 'memory_gib = "80GB"', "device.memory_gib"),
        ("memory_gib = 80", "memory_gib = 80GB", "line 8, 'memory_gib = 80GB'.*without a unit"),
        ("memory_gib = 80", "memory_gib = -80", "device.memory_gib: .*greater than 0"),
        ("memory_gib", "memory_gb", r"device.memory_gb is not a known key \(did you mean device.memory_gib\?\)$"),
        ("nodes = 1", "nodes 1", "line 3"),
    ],
)
def test_bad_files_name_the_field(tmp_path, old, new, message):
    (tmp_path / "cluster.toml").write_text(H100.replace(old, new, 1))
    with pytest.raises(sp.InputError, match=message):
        sp.Cluster.load(tmp_path / "cluster.toml")


def test_detect_reads_torchruns_environment(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert sp.Cluster.detect().devices == 1
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    cluster = sp.Cluster.detect()
    assert (cluster.name, cluster.nodes, cluster.devices_per_node) == ("cpu", 3, 2)


def test_gpus_are_recognised_by_name():
    assert preset_for("NVIDIA A100-SXM4-40GB", 39.4) == ("a100-40gb", None)
    assert preset_for("NVIDIA H100 80GB HBM3", 79.2) == ("h100-sxm", None)
    assert "speeds of the h100-sxm preset" in preset_for("NVIDIA H100 PCIe", 79.2)[1]
    preset, assumption = preset_for("NVIDIA RTX A1000", 8)
    assert preset == "l40s" and "no preset for the GPU 'NVIDIA RTX A1000'. Assuming its own 8 GiB" in assumption


@pytest.mark.parametrize(
    ("gpu", "preset", "devices"),
    [
        ("NVIDIA GB200", "gb200", 4),
        ("NVIDIA B300 SXM6 AC", "b300", 8),
        ("NVIDIA GH200 120GB", "gh200", 4),
        ("NVIDIA H20-3e", "h20", 8),
        ("AMD Instinct MI355X", "mi355x", 8),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000", 8),
        ("NVIDIA GeForce RTX 4090", "rtx-4090", 2),
    ],
)
def test_todays_gpus_have_presets_with_their_own_nodes(gpu, preset, devices):
    assert preset_for(gpu, 80) == (preset, None) and sp.Cluster.preset(preset).devices == devices
    assert preset_for(f"{gpu} Laptop GPU", 80)[1]


def gigabytes(cluster, kind, ranks, stride=1):
    return Group.of(cluster, ranks, stride).links[kind][1] / 1e9


def test_a_domain_is_a_third_level_of_link():
    """Across two NVL72 racks, 64 GPUs were measured at 688 for an all-gather, and at 83 for an all-to-all."""
    rack = sp.Cluster.preset("gb200", nodes=16)
    halves = rack.model_copy(update={"domain": rack.domain.model_copy(update={"nodes": 8})})
    assert gigabytes(rack, "all-to-all", 64) == 667 and gigabytes(halves, "all-to-all", 64) == pytest.approx(
        83, rel=0.1
    )
    assert gigabytes(halves, "all-gather", 64) == pytest.approx(688, rel=0.1)
    assert [rack.resized(nodes).joined_devices for nodes in (1, 18, 32, 36)] == [4, 72, 64, 72]
    sends = [gigabytes(halves, "send", 2, stride_between(halves, 4, at, at + 1)) for at in range(3)]
    assert sends == [693, 45, 693]


def test_a_narrow_group_has_only_some_of_a_meshs_links():
    assert [gigabytes(sp.Cluster.preset("mi300x"), "all-reduce", ranks) for ranks in (2, 4, 8)] == [43, 129, 301]


@pytest.mark.parametrize("name", ["cpu", "h100-sxm", "gb200"])
def test_a_saved_cluster_loads_equal(tmp_path, name):
    cluster = sp.Cluster.preset(name, nodes=3)
    cluster.save(tmp_path / "cluster.toml")
    assert sp.Cluster.load(tmp_path / "cluster.toml") == cluster


def test_calibration_gives_every_rank_the_same_cluster_with_its_own_figures(ranks, tmp_path):
    def measure():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCAL_WORLD_SIZE", "2")
            patch.setattr("stageplan.runtime.measuring.calibration._SECONDS_EACH", 0.01)
            patch.setattr("stageplan.runtime.measuring.calibration._PASSES", 2)
            state = torch.get_rng_state()
            cluster = sp.Cluster.calibrate()
        assert torch.equal(state, torch.get_rng_state())
        return cluster

    cluster, *others = ranks(4).run(measure)
    assert others == [cluster] * 3 and (cluster.nodes, cluster.devices_per_node) == (2, 2)
    preset = sp.Cluster.preset("cpu")
    assert cluster.device.tflops_32_bit != preset.device.tflops_32_bit and cluster.inter_node != preset.inter_node
    assert 0 < cluster.device.masked_attention_share <= 1
    assert {link.ranks for links in cluster.intra_node.measured.values() for link in links} == {2}
    cluster.save(tmp_path / "cluster.toml")
    assert sp.Cluster.load(tmp_path / "cluster.toml") == cluster


def pretend_gpus(monkeypatch, name, capability):
    gpus = {"is_available": True, "device_count": 8, "get_device_name": name, "get_device_capability": capability}
    for function, answer in gpus.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", "7.0" if name.startswith("AMD") else None)
    monkeypatch.setattr("stageplan.cluster.detect.device_memory_bytes", lambda: 80 * 2**30)


@pytest.mark.filterwarnings("ignore:There is no preset")
@pytest.mark.parametrize(
    ("name", "capability", "has_flash", "has_grouped"),
    [
        ("AMD Instinct MI300X", (9, 4), False, False),
        ("NVIDIA H800", (9, 0), True, True),
        ("NVIDIA A100-SXM4-80GB", (8, 0), True, False),
        ("Tesla V100-SXM2-32GB", (7, 0), False, False),
    ],
)
def test_the_plan_and_the_kernels_agree_on_what_a_gpu_has(monkeypatch, name, capability, has_flash, has_grouped):
    pretend_gpus(monkeypatch, name, capability)
    tensor = mock.Mock(device=torch.device("cuda"), is_cpu=False, shape=(8, 8, 8), dtype=torch.bfloat16, itemsize=2)
    assert fused.runs_on(tensor, tensor) == has_flash
    assert products.has_one_kernel(tensor) == sp.Cluster.detect().device.has_grouped_kernel == has_grouped


def without(text, *keys):
    return "\n".join(line for line in text.splitlines() if not line.startswith(keys))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (without(H100, "kind", "multiprocessors"), "gpu"),
        (without(CPU, "kind", "host_microseconds"), "cpu"),
        (without(CPU, "kind").replace('"cpu"', '"my laptop"'), "cpu"),
        (CPU.replace('kind = "cpu"', 'kind = "gpu"'), "gpu"),
    ],
    ids=["a gpu", "named cpu", "a renamed cpu", "given"],
)
def test_a_file_need_not_give_the_kind(tmp_path, text, kind):
    (path := tmp_path / "cluster.toml").write_text(text)
    (cluster := sp.Cluster.load(path)).save(path)
    assert cluster.device.kind == kind and sp.Cluster.load(path) == cluster


def test_a_gpu_without_multiprocessors_is_priced_as_a_gpu(tmp_path):
    planner, seconds = sp.Planner(llama(1), tokens()), []
    vague = without(H100, "kind", "multiprocessors")
    for text in (vague, H100.replace("= 132", "= 0"), vague.replace("[device]", '[device]\nkind = "cpu"')):
        (tmp_path / "cluster.toml").write_text(without(text, "dispatch_microseconds"))
        seconds.append(planner.search(sp.Cluster.load(tmp_path / "cluster.toml").resized(1, 1)).step_seconds)
    assert seconds[0] == seconds[1] < seconds[2]  # a CPU pays for each view


def test_without_torchrun_a_node_has_a_rank_for_each_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "32")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    pretend_gpus(monkeypatch, "NVIDIA H100 80GB HBM3", (9, 0))
    with pytest.warns(match="Assuming 8 ranks on each node"):
        cluster = sp.Cluster.detect()
    assert (cluster.nodes, cluster.devices_per_node) == (4, 8)


def test_a_kind_may_be_typed_in_capitals_and_a_measured_network_needs_two_nodes(tmp_path):
    sp.Cluster.preset("l40s").save(path := tmp_path / "cluster.toml")
    path.write_text(text := path.read_text().replace('"gpu"', '"GPU"'))
    assert "GPU" in text and sp.Cluster.load(path) == sp.Cluster.preset("l40s")
    path.write_text(f"{text}\n[inter_node.measured.send]\nranks = 1\ngbytes_per_second = 1\nlatency_microseconds = 1")
    with pytest.raises(sp.InputError, match="counts the nodes"):
        sp.Cluster.load(path)

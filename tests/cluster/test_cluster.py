from importlib import resources

import pytest

import stageplan as sp
from stageplan.cluster.cluster import preset_for

H100 = (resources.files("stageplan.cluster") / "presets" / "h100-sxm.toml").read_text()


@pytest.mark.parametrize("name", ["cpu", "a100-40gb", "a100-80gb", "h100-sxm", "h200", "b200", "l40s"])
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
        ("memory_gib", "memory_gb", "device.memory_gb"),
        ("nodes = 1", "nodes 1", "line 3"),
    ],
)
def test_bad_files_name_the_field(tmp_path, old, new, message):
    (tmp_path / "cluster.toml").write_text(H100.replace(old, new))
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
    assert [preset_for(*gpu) for gpu in [("NVIDIA A100-SXM4-40GB", 39.4), ("NVIDIA H100 80GB HBM3", 79.2)]] == [
        "a100-40gb",
        "h100-sxm",
    ]
    with pytest.warns(UserWarning, match="no preset for the GPU 'NVIDIA RTX A1000'"):
        preset_for("NVIDIA RTX A1000", 8)

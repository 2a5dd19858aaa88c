"""Checkpoints, saved-tensor hooks and sharded models, on each version of PyTorch."""

import json
import os
import subprocess
import sys

import pytest
import simulated_gpu

from support import ROOT

P, G, S, A, OTHER = "parameters", "gradients", "optimizer state", "activations", "other"
# Four blocks that each save two tensors. A checkpoint keeps only a block's input.
MODEL, SHARDED = {P: 4, A: 8}, {P: 1, G: 1, S: 1, A: 8}
PACKED = ("as_it_is", "in_a_tuple", "in_a_dict", "in_an_object", "in_a_closure")
# By scene, the MiB of each role on the device, and the techniques that it shows.
EXPECTED = {
    "plain": (MODEL | {OTHER: 1}, ""),
    "changed_in_place": ({A: 2}, ""),
    # The graph still ends in the input, which has a gradient.
    "after_backward": ({P: 4, G: 5, A: 1}, ""),
    "checkpoint": ({P: 4, A: 4, OTHER: 1}, "checkpointing"),
    "reentrant": ({P: 4, A: 4, OTHER: 1}, "checkpointing"),
    "selective": ({P: 4, A: 8, OTHER: 1}, "checkpointing"),
    "nested_checkpoints": ({P: 4, A: 2}, "checkpointing"),
    # The failed hook's argument is the other array. The reentrant kind also has its output.
    "failed_backward": ({P: 4, G: 2, A: 4, OTHER: 1}, "checkpointing"),
    "failed_reentrant_backward": ({P: 4, G: 2, A: 5, OTHER: 1}, "checkpointing"),
    "leak_of_checkpoints": ({P: 4, A: 20}, "checkpointing"),
    **{f"packed_{how}": (MODEL, "") for how in PACKED},
    "key_into_a_global": (MODEL, ""),
    "key_into_a_list": (MODEL, ""),
    "key_into_an_attribute": (MODEL | {OTHER: 1}, ""),
    "attributes_of_a_context": ({A: 4}, ""),
    "offloaded": ({P: 4, A: 1}, "checkpointing offloading"),
    "offloaded_to_a_store": ({P: 4}, "offloading"),
    # Eight halves, and the half-precision copies of three weights.
    "autocast": ({P: 4, A: 5.5}, "low_precision"),
    "half_precision": ({P: 2}, "low_precision"),
    "switched_off": ({P: 4}, ""),
    "switched_on": ({P: 4}, "checkpointing low_precision"),
    "subclasses": ({P: 2, G: 1, OTHER: 3}, ""),
    "saved_jagged_tensors": ({A: 3}, ""),
    # One rank of four.
    "fsdp2": (SHARDED, "sharding"),
    "fsdp1": (SHARDED, "sharding"),
    "fsdp1_without_shards": (MODEL | {G: 4, S: 4}, ""),
    "zero": (MODEL | {G: 4, S: 1}, "sharding"),
    # Of two blocks. The first input and the last output are whole, and two quarters lie between.
    "tensor_parallel": ({P: 0.5, G: 0.5, S: 0.5, A: 2.5}, "sharding"),
}
NEED_A_GPU = {"offloaded", "offloaded_to_a_store", "fsdp1", "fsdp1_without_shards"}


@pytest.fixture(scope="module", params=["cpu", "2.11.0", "2.9.1", "2.4.1"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def outcomes(version, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    if version == "cpu":
        pytest.importorskip("torch")
        env = {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""}
    else:
        env = simulated_gpu.environment(folder, torch=version)
    command = [sys.executable, ROOT / "tests/census/training_scenes.py"]
    child = subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr[-4000:]
    return json.loads(child.stdout)


@pytest.fixture
def expected(version):
    lacking = {"cpu": NEED_A_GPU, "2.4.1": {"selective"}}.get(version, ())
    return {scene: figures for scene, figures in EXPECTED.items() if scene not in lacking}


def test_each_role_has_the_size_that_follows_from_the_shapes(outcomes, expected):
    assert {scene: outcomes[scene]["roles"] for scene in expected} == {
        scene: roles for scene, (roles, _) in expected.items()
    }


def test_a_technique_is_named_only_where_it_is_on(outcomes, expected):
    assert {scene: " ".join(outcomes[scene]["techniques"]) for scene in expected} == {
        scene: techniques for scene, (_, techniques) in expected.items()
    }


def test_checkpointing_is_recorded_with_no_census(outcomes):
    assert outcomes["first_call"]["techniques"] == ["checkpointing"]
    assert outcomes["earlier_call"]["techniques"] == []


def test_offloaded_tensors_count_on_the_host(outcomes, version):
    assert outcomes["offloaded"]["host"][A] == 4
    # Hooks also get three of the weights, and only a move to another device copies them.
    assert outcomes["offloaded_to_a_store"]["host"][A] == (8 if version == "cpu" else 11)


def test_a_running_total_is_charged_with_its_checkpoints(outcomes):
    assert outcomes["leak_of_checkpoints"]["holder"] == {"graphs": 5, "saved": 20, "arrays": 1}


def test_all_is_measured_and_none_of_the_jobs_code_runs(outcomes):
    assert [scene for scene, found in outcomes.items() if found["calls"] or found["is_cut"]] == []

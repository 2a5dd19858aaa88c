"""`stormlog.torch.estimate`, on the jobs in torch_jobs.py."""

from pathlib import Path

import pytest

from support import MIB

WEIGHTS = 4 * (256 * 256 + 256) * 4
ACTIVATION = 1024 * 256 * 4


@pytest.fixture(scope="module")
def outcomes(outcomes_of):
    return outcomes_of("torch_jobs.py")


@pytest.fixture(scope="module")
def peak(outcomes):
    return lambda name: outcomes[name]["peak_bytes"]


def line_of(text):
    lines = Path(__file__).with_name("torch_jobs.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"torch_jobs.py:{number}"


@pytest.mark.parametrize(
    "name",
    [
        *("mlp", "small batch", "foreach", "fused", "autocast", "checkpoint", "torch.load"),
        *("reentrant checkpoint", "convolutions", "inference", "encoding", "lstm"),
        *("from_config", "from_pretrained"),
    ],
)
def test_the_estimate_is_near_the_real_peak(outcomes, peak, name):
    assert peak(name) == pytest.approx(outcomes["real peaks"][name], rel=0.1)
    assert sum(outcomes[name]["categories"].values()) == peak(name)


def test_the_peak_is_broken_down_by_category(outcomes):
    assert outcomes["foreach"]["categories"] == pytest.approx(
        {
            "parameters": WEIGHTS,
            "gradients": WEIGHTS,
            "optimizer state": 2 * WEIGHTS,
            "activations": 0,
            "temporaries": WEIGHTS,
        },
        abs=2048,
    )
    # The batch, and each block's linear output, dropout mask and result.
    assert outcomes["mlp"]["categories"]["activations"] == pytest.approx(13 * ACTIVATION, abs=64)


def test_a_module_has_its_weights_state_and_activations_and_those_of_its_children(outcomes):
    modules = outcomes["mlp"]["modules"]
    assert modules["Sequential.1.0"] == pytest.approx(3 * WEIGHTS / 4 + ACTIVATION, abs=64)
    assert modules["Sequential.1.2"] == 2 * ACTIVATION
    assert modules["Sequential.1"] == modules["Sequential.1.0"] + modules["Sequential.1.2"]


def test_the_table_names_the_lines_that_take_most(outcomes):
    text = outcomes["mlp"]["text"]
    assert "for PyTorch on the CPU" in text
    assert f"parameters {line_of('nn.GELU()')}" in " ".join(text.split())
    assert "in Sequential[*][*], from dropout, float32[1024, 256]" in text


def parts_of(outcome, role):
    return {
        (part["module"], part["operation"], f"torch_jobs.py:{part['location']['line']}"): part
        for part in outcome["peak"]["parts"]
        if part["role"] == role
    }


def test_the_peak_has_each_parts_line_module_operation_and_shape(outcomes):
    peak, forward = outcomes["mlp"]["peak"], line_of("def train(")
    assert (peak["device"], peak["step"]) == ("host", 2)
    assert sum(part["bytes"] for part in peak["parts"]) == outcomes["mlp"]["peak_bytes"]
    part = parts_of(outcomes["mlp"], "activations")["Sequential[*][*]", "linear", forward]
    assert (part["bytes"], part["shape"], part["dtype"]) == (4 * ACTIVATION, [1024, 256], "float32")
    assert outcomes["mlp"]["largest"][0]["bytes"] == peak["parts"][0]["bytes"] == 8 * ACTIVATION


def test_what_the_backward_pass_makes_belongs_to_its_forward_operation(outcomes):
    outcome, backward = outcomes["from_config"], line_of("mean().backward()")
    assert outcome["peak"]["activity"] == "the backward pass"
    part = parts_of(outcome, "temporaries")["GPT2LMHeadModel", "cross_entropy", backward]
    assert (part["bytes"], part["shape"]) == (2 * 256 * 2000 * 4, [256, 2000])
    assert "transformer.h[*].mlp.c_fc" in {key[0] for key in parts_of(outcome, "activations")}


def test_savings_show(peak):
    assert peak("fused") < peak("small batch") < peak("foreach")
    for device, plain in (("", "mlp"), ("cuda ", "cuda")):
        assert peak(f"{device}checkpoint") < 0.9 * peak(plain)
        assert peak(f"{device}autocast") < 0.9 * peak(plain)


def test_a_model_larger_than_the_machine_is_estimated(outcomes):
    assert outcomes["huge"]["categories"]["parameters"] == 4 * (2**36 + 2**18)


def test_a_compiled_model_is_estimated_as_if_it_were_not(peak):
    assert peak("compiled") == peak("mlp")


def test_another_thread_trains_and_saves_as_usual_but_saves_no_fakes(outcomes):
    assert outcomes["other threads"] == [16 * 16 * 4, 2, False, True, ["real.pt"]]


def test_older_files_are_spared_during_the_estimate_and_only_then(outcomes):
    assert outcomes["older files"] == [dict.fromkeys("abcd", "real"), 7]


def test_a_single_step_is_pointed_out(outcomes):
    assert "let it take two" in outcomes["one step"]["text"]
    assert "let it take two" not in outcomes["mlp"]["text"]


def test_a_cuda_job_gets_cudas_kernels_without_a_gpu(outcomes, peak):
    assert outcomes["cuda"]["backend"] == "PyTorch on a CUDA GPU"
    # Dropout's four masks take a byte for each number, not four.
    assert peak("mlp") - peak("cuda") == pytest.approx(4 * ACTIVATION * 3 / 4, abs=8192)
    assert peak("cuda small batch") == pytest.approx(peak("foreach"), abs=8192)
    scores = 4 * 2048 * 2048 * 4
    assert peak("cuda attention") < scores / 4 < scores < peak("cpu attention")


def test_a_usual_gpu_loop_runs_and_its_data_on_the_host_is_not_counted(outcomes):
    loop = outcomes["usual_gpu_loop"]
    assert 0 < loop["peak_bytes"] < MIB / 16
    # Two models, each with two tensors of less than the allocator's smallest block.
    assert loop["categories"]["parameters"] == 4 * 512
    assert line_of("total += loss.item()") in loop["notes"][-1]


def test_the_fullest_gpu_is_the_one_reported(outcomes, peak):
    assert peak("two_gpus") == 8 * MIB
    assert "cuda:1, the fullest of 2" in outcomes["two_gpus"]["backend"]


def test_small_constants_keep_their_values(peak):
    assert peak("schedule") == 3 * MIB


def test_generation_runs_to_its_full_length_and_says_what_was_assumed(outcomes):
    assert f"values under {line_of('model.generate')}" in outcomes["generation"]["text"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("branch", ".sum() > 0"),
        ("comparison", "loss < 0.1"),
        ("selection", "scores[scores > 0]"),
        ("length", "torch.randint(9, ())"),
        ("numpy", "randn(3).numpy()"),
        ("pointer", ".data_ptr()"),
    ],
)
def test_code_that_needs_values_is_named(outcomes, name, source):
    error = outcomes[name]["error"]
    assert f"{line_of(source)} " in error
    assert "needs the values in a tensor" in error


def test_a_lazy_module_gets_its_size_from_its_input(outcomes):
    assert outcomes["lazy"]["categories"]["parameters"] == 1024 * 256 * 4


def test_a_fault_in_the_job_is_named(outcomes):
    assert f"{line_of('torch.randn(3, 3)')} " in outcomes["mismatch"]["error"]
    assert "RuntimeError" in outcomes["mismatch"]["error"]
    assert "SystemExit" in outcomes["exit"]["error"]
    assert "made no PyTorch tensor" in outcomes["empty"]["error"]
    assert "was given a Linear" in outcomes["model"]["error"]


def test_a_real_model_and_optimizer_are_counted_and_left_as_they_were(outcomes):
    real = outcomes["real objects"]
    assert real["change"] is None
    assert real["stepped"]["categories"]["optimizer state"] == pytest.approx(WEIGHTS / 2, rel=0.02)
    assert real["moved"]["backend"] == "PyTorch on a CUDA GPU"


def test_a_failed_job_leaves_schedules_random_streams_and_settings_as_they_were(outcomes):
    found = outcomes["surroundings"]
    assert "(`weight.data = weight.data.half()`): this would change a real" in found["error"]
    assert found["after"] == found["before"]


def test_a_modelled_workspace_is_pointed_out(outcomes):
    assert "modelled, not measured" in outcomes["convolutions"]["text"]
    assert "modelled" not in outcomes["mlp"]["text"]


def test_a_checkpoint_is_not_overwritten_with_fakes(outcomes):
    assert outcomes["checkpoint kept"]

"""`stormlog.tensorflow.estimate`, on the models in keras_models.py."""

import pytest

from support import KERAS_EXTRAS, without

LAYER = (256 * 256 + 256) * 4
WEIGHTS = 4 * LAYER + 257 * 4
ACTIVATION = 4096 * 256 * 4


@pytest.fixture(scope="module")
def outcomes(outcomes_of):
    return outcomes_of("keras_models.py", **without(*KERAS_EXTRAS))


@pytest.mark.parametrize("name", ["mlp", "recurrent", "language model"])
def test_the_estimate_is_within_its_stated_error(outcomes, name):
    outcome = outcomes[name]
    assert "within 25%" in outcome["notes"][0]
    assert outcome["peak_bytes"] == pytest.approx(outcome["real"], rel=0.25)
    assert not outcome["optimizer built"]


def test_the_peak_is_broken_down_by_category_and_layer(outcomes):
    mlp = outcomes["mlp"]
    assert sum(mlp["categories"].values()) == mlp["peak_bytes"]
    assert mlp["categories"]["parameters"] == WEIGHTS
    assert mlp["modules"]["mlp/hidden1"] == pytest.approx(3 * LAYER + ACTIVATION, rel=0.001)


def test_the_peak_has_each_parts_line_layer_operation_and_shape(outcomes):
    parts = outcomes["gated"]["peak"]["parts"]
    assert sum(part["bytes"] for part in parts) == outcomes["gated"]["peak_bytes"]
    wide, batch = parts[:2]
    assert wide["location"]["source"] == "return self.wide(inputs)"
    assert (wide["role"], wide["module"], wide["operation"]) == (
        "activations",
        "gate.linear_1",
        "MatMul",
    )
    assert (wide["bytes"], wide["shape"], wide["dtype"]) == (
        4 * ACTIVATION,
        [4096, 1024],
        "float32",
    )
    assert (batch["holder"], batch["bytes"], batch["location"]) == ("the batch", ACTIVATION, None)


@pytest.mark.parametrize(("name", "copies"), [("mlp", 2), ("momentum", 1), ("not compiled", 2)])
def test_the_optimizers_state_is_counted(outcomes, name, copies):
    outcome = outcomes[name]
    assert outcome["categories"]["optimizer state"] == pytest.approx(copies * WEIGHTS, rel=0.001)
    assert ("Adam was assumed" in outcome["notes"][-1]) == (name == "not compiled")


def test_inference_keeps_only_the_batch_and_two_layers_outputs(outcomes):
    assert outcomes["inference"]["peak_bytes"] == WEIGHTS + 3 * ACTIVATION


def test_mixed_precision_halves_a_layers_output_and_copies_its_kernel(outcomes):
    expected = 3 * LAYER + ACTIVATION / 2 + LAYER / 2
    assert outcomes["mixed"]["modules"]["mlp/hidden1"] == pytest.approx(expected, rel=0.001)


def test_a_model_may_be_unbuilt_or_have_several_inputs(outcomes):
    assert outcomes["not built"]["categories"]["parameters"] == 101 * 8 * 4
    assert outcomes["two inputs"]["categories"]["parameters"] == (100 * 16 + 133) * 4
    assert outcomes["one spec"]["peak_bytes"] == outcomes["two inputs"]["peak_bytes"]
    assert outcomes["arrays"]["peak_bytes"] == outcomes["mlp"]["peak_bytes"]


def test_fit_takes_a_model_and_its_batch_shape(outcomes):
    assert outcomes["fit"]["peak_bytes"] == outcomes["mlp"]["peak_bytes"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no batch size", "(None, 256) is no batch shape"),
        ("wrong shape", "(2, 3)"),
        ("peeking", "`return inputs * inputs.numpy().max()`"),
        ("no model", "needs a Keras model"),
        ("fit without a shape", "must return (model, batch_shape)"),
    ],
)
def test_bad_input_is_explained(outcomes, name, words):
    assert words in outcomes[name]["error"]

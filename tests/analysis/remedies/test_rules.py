"""Each rule's evidence and price, on made-up moments."""

import attrs
import pytest

from stormlog._base.blocks import to_text
from stormlog._model.peak_blocks import peak_blocks
from stormlog.plugin import (
    Change,
    Library,
    Location,
    Moment,
    Peak,
    PeakPart,
    Settings,
    Situation,
    hookimpl,
    keeping,
    with_remedies,
)
from stormlog.testing import registered
from support import MIB

FORWARD, BACKWARD = "the forward pass", "the backward pass"
OPTIMIZER, EVALUATION = "the optimizer's step", "an evaluation"


def part(line, mib, role="activations", activity=None, source="...", **fields):
    location = Location(file="train.py", line=line, source=source)
    fields.setdefault("dtype", "float32" if "shape" in fields else None)
    return PeakPart(bytes=mib * MIB, role=role, location=location, activity=activity, **fields)


def moment(*parts):
    """The last part's line is running."""
    return Moment(bytes=sum(each.bytes for each in parts), parts=parts, running=parts[-1])


def advised(*moments, device="cuda:0", packages=("torch",), techniques=(), room=None, **fields):
    situation = Situation(
        device=device,
        moments=moments,
        packages=frozenset(packages),
        techniques=frozenset(techniques),
        room_bytes=room and room * MIB,
        **{"steps": 5, "has_died": bool(room)} | fields,
    )
    return with_remedies(Peak.of(device, moments[0].parts), situation)


def savings(peak):
    return {r.name: r.saves_bytes and round(r.saves_bytes / MIB) for r in peak.remedies}


def advice(peak, name):
    return next(each.advice for each in peak.remedies if each.name == name)


def optimizer(name="AdamW", **values):
    return Settings(of="optimizer", name=name, values=values)


def blocks(repeats, **values):
    return Settings(of="blocks", values={"repeats": repeats, **values})


WEIGHTS = part(1, 100, "parameters", shape=(1024, 256))
STATE, GRADIENTS = part(9, 200, "optimizer state"), part(8, 100, "gradients", BACKWARD)


def deep(layers):
    """Each block keeps an input of 16 MiB and a wide array of 64."""
    inside = {"activity": FORWARD}
    return (
        part(3, 16 * layers, module="blocks[*].norm", shape=(64, 256, 256), **inside),
        part(4, 64 * layers, module="blocks[*].up", shape=(64, 256, 1024), **inside),
    )


def test_checkpointing_keeps_the_inputs_and_one_block():
    peak = advised(moment(WEIGHTS, STATE, *deep(20)), settings=(blocks(20),))
    assert savings(peak)["checkpointing"] == 1600 - 20 * 16 - 80
    assert advice(peak, "checkpointing").startswith("Checkpoint each of blocks[*] with torch")
    assert peak.remedies[0].changes == "speed"


def test_a_plain_chain_of_layers_is_checkpointed_in_segments():
    chain = part(4, 16 * 64, activity=FORWARD, module="net[*]", shape=(4096, 1024))
    peak = advised(moment(WEIGHTS, chain))
    assert "in 8 segments" in advice(peak, "checkpointing")
    assert savings(peak)["checkpointing"] == 16 * (64 - 8 - 8)


def test_the_next_highest_moment_becomes_the_peak():
    top = moment(WEIGHTS, STATE, *deep(20))
    step = moment(WEIGHTS, STATE, GRADIENTS, part(9, 1100, "temporaries", OPTIMIZER))
    assert savings(advised(top, step))["checkpointing"] == 1900 - 1500


@pytest.mark.parametrize(
    ("technique", "name"),
    [
        ("checkpointing", "checkpointing"),
        ("low_precision", "mixed precision"),
        ("offloading", "offloading"),
        ("sharding", "sharding"),
    ],
)
def test_what_is_on_is_not_offered(technique, name):
    top = moment(part(1, 900, "parameters"), *deep(20))
    fields = {"room": 2000, "ranks": 4, "settings": (blocks(20),)}
    assert name in savings(advised(top, **fields))
    assert name not in savings(advised(top, techniques=[technique], **fields))


def test_a_job_that_died_in_its_tenth_block_needs_them_all():
    settings = blocks(40), blocks(2), optimizer(trained_bytes=100 * MIB)
    peak = advised(moment(WEIGHTS, *deep(10)), room=1150, steps=0, settings=settings)
    assert peak.needs_at_least_bytes == (100 + 200 + 40 * 80) * MIB
    # A quarter would fit, but not beside Adam's state and the gradients that accumulate.
    assert "from 64 to 8, and accumulate gradients over 8" in advice(peak, "a smaller batch")
    enough = {each.name: each.is_enough for each in peak.remedies}
    assert (enough["a smaller batch"], enough["mixed precision"]) == (True, False)
    assert "It needs at least 3.4 GiB, and there was room for 1.1 GiB" in told(peak)


def told(peak):
    return to_text(peak_blocks(peak, "The peak"))


def test_the_optimizers_state_is_still_to_come_in_the_first_step():
    top = moment(part(1, 1000, "parameters"), part(4, 50, activity=FORWARD))
    settings = (optimizer(trained_bytes=1000 * MIB),)
    peak = advised(top, room=1040, steps=0, settings=settings)
    assert peak.needs_at_least_bytes == 5000 * MIB
    frozen = (optimizer(trained_bytes=10 * MIB),)
    assert advised(top, room=1040, steps=0, settings=frozen).needs_at_least_bytes == 1070 * MIB


def test_what_adams_failed_first_step_held_beyond_its_state_can_be_fused_away():
    model = part(1, 1000, "parameters"), part(8, 1000, "gradients", BACKWARD)
    top = moment(*model, part(9, 2500, "optimizer state", OPTIMIZER))
    peak = advised(top, room=4450, steps=0, settings=(optimizer(trained_bytes=1000 * MIB),))
    best = peak.remedies[0]
    assert (best.name, best.saves_bytes, best.is_enough) == ("a fused optimizer", 1000 * MIB, True)


def test_remedies_may_be_enough_only_together():
    top = moment(part(1, 100, "parameters"), part(9, 800, "optimizer state"), *deep(10))
    peak = advised(top, room=500, settings=(blocks(10), optimizer()))
    assert not any(each.is_enough for each in peak.remedies)
    assert set(peak.enough_together) == {"a smaller batch", "a smaller optimizer"}
    assert "None is enough alone. Together," in told(peak)
    hopeless = advised(top, room=20, settings=(blocks(10), optimizer()))
    assert not hopeless.enough_together
    assert "nor are any three together" in told(hopeless)


def test_after_a_kill_at_an_unknown_limit_nothing_is_called_enough():
    peak = advised(moment(WEIGHTS, *deep(10)), has_died=True, settings=(blocks(10),))
    assert {each.is_enough for each in peak.remedies} == {None}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps=8"),
        ({"accumulate_grad_batches": 1}, "accumulate_grad_batches=2"),
    ],
)
def test_a_trainers_accumulation_is_named(settings, words):
    peak = advised(moment(WEIGHTS, *deep(4)), settings=(Settings(of="Trainer", values=settings),))
    assert words in advice(peak, "a smaller batch")


def test_of_two_loaders_only_the_arrays_tell_the_batch_size():
    loaders = tuple(Settings(of="DataLoader", values={"batch_size": n}) for n in (64, 128))
    assert "from 64 to 32" in advice(advised(moment(*deep(4)), settings=loaders), "a smaller batch")
    shapeless = moment(part(4, 512, activity=FORWARD))
    assert "by half" in advice(advised(shapeless, settings=loaders), "a smaller batch")


def test_a_batch_of_one_gets_a_shorter_sequence():
    long = part(4, 512, activity=FORWARD, module="mlp", shape=(1, 8192, 4096))
    found = savings(advised(moment(WEIGHTS, long)))
    assert found["a shorter sequence"] == 256
    assert "a smaller batch" not in found


@pytest.mark.parametrize("rows", [2048, 32768])
def test_the_loss_is_chunked_even_if_there_are_as_many_tokens_as_words(rows):
    mib, shape = rows // 8, (rows, 32768)
    top = moment(
        part(1, 32, "parameters", shape=(32768, 256)),
        part(5, mib, activity=FORWARD, module="lm_head", shape=shape),
        part(6, mib, operation="cross_entropy", shape=shape),
        part(8, 2 * mib, "temporaries", BACKWARD),
    )
    best = advised(top).remedies[0]
    assert (best.name, best.location.line) == ("a chunked loss", 6)
    assert best.saves_bytes == 3.5 * mib * MIB


def test_a_loss_over_all_pairs_is_computed_in_blocks():
    pairs = part(6, 1024, activity=FORWARD, operation="cross_entropy", shape=(16384, 16384))
    peak = advised(moment(WEIGHTS, pairs), packages=["jax"])
    assert savings(peak)["pairs in blocks"] == 896
    assert "jax.checkpoint" in peak.remedies[0].advice
    assert "a chunked loss" not in savings(peak)
    assert next(r for r in peak.remedies if r.name == "a smaller batch").changes == "results"


def test_attention_is_fused_only_if_it_is_not_yet():
    fields = {"activity": FORWARD, "module": "layers[*].attn", "shape": (4, 8, 2048, 2048)}
    library = Library(name="transformers")
    peak = advised(moment(WEIGHTS, part(4, 1024, operation="softmax", library=library, **fields)))
    assert savings(peak)["fused attention"] >= 1024 - 100
    assert 'attn_implementation="sdpa"' in advice(peak, "fused attention")
    fused = part(4, 1024, operation="scaled_dot_product_attention", **fields)
    assert "fused attention" not in savings(advised(moment(WEIGHTS, fused)))


def test_an_allocators_sizes_do_in_place_of_shapes():
    def made(line, mib, each, *what, **fields):
        return part(line, mib, *what, each_bytes=each * MIB, module="layers[*].attn", **fields)

    top = moment(
        made(3, 8 * 16, 16, "activations", FORWARD, operation="linear"),
        made(4, 8 * 256, 256, "activations", FORWARD, operation="softmax"),
        made(8, 2 * 256, 256, "temporaries", BACKWARD),
    )
    found = savings(advised(top))
    assert found["fused attention"] == 10 * 256
    assert found["checkpointing"] == 7 * 256 - 16


def test_no_grad_is_only_for_a_graph_that_no_backward_pass_uses():
    def offered(activity, **fields):
        graph = [attrs.evolve(each, activity=activity) for each in deep(10)]
        return "no_grad" in savings(advised(moment(WEIGHTS, *graph), **fields))

    assert offered(EVALUATION)
    assert offered(FORWARD, steps=0)
    assert not offered(FORWARD)
    # Its backward pass may have been about to come.
    assert not offered(FORWARD, steps=0, has_died=True)
    assert offered(FORWARD, steps=0, has_died=True, settings=(blocks(10, training=0),))
    training = blocks(10, training=1)
    assert offered(FORWARD, steps=0, has_died=True, settings=(training,))
    assert not offered(FORWARD, steps=0, has_died=True, settings=(training, optimizer()))


def test_a_function_named_evaluate_may_be_trained():
    graph = [attrs.evolve(each, activity=EVALUATION) for each in deep(10)]
    earlier = moment(WEIGHTS, *graph, part(8, 1, "temporaries", BACKWARD))
    found = savings(advised(moment(WEIGHTS, part(2, 2), *graph), earlier))
    assert "no_grad" not in found
    assert found["a smaller batch"] == pytest.approx(400, abs=2)


def test_many_blocks_inner_arrays_show_a_graph_and_a_cache_does_not():
    def offered(operation):
        fields = {"module": "h[*].mlp", "operation": operation, "each_bytes": 64 * MIB}
        kept = part(4, 640, "temporaries", EVALUATION, **fields)
        return "no_grad" in savings(advised(moment(WEIGHTS, kept)))

    assert offered("gelu")
    assert not offered("cat")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (optimizer(), {"a fused optimizer": 100}),
        (optimizer("RMSprop"), {"foreach=False": 98}),
        (optimizer("RMSprop", foreach=0), {}),
        (optimizer(fused=1), {}),
    ],
)
def test_the_optimizers_temporaries(settings, expected):
    top = moment(WEIGHTS, STATE, GRADIENTS, part(9, 100, "temporaries", OPTIMIZER))
    found = savings(advised(top, settings=(settings,)))
    assert ("a smaller optimizer" in found) == (settings.name == "AdamW")
    found.pop("a smaller optimizer", None)
    assert found == expected


def test_with_no_census_the_optimizer_is_known_by_its_file():
    stack = (Location(file="/site-packages/torch/optim/adam.py", line=1),)
    top = moment(WEIGHTS, STATE, GRADIENTS, part(9, 100, "temporaries", OPTIMIZER, stack=stack))
    assert advised(top).remedies[0].advice.startswith("Give the optimizer fused=True")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"holder": "the buffer of shuffle()"}, "buffer_size"),
        ({"holder": "the buffer of cache()"}, "filename"),
        ({"holder": "trainer.predict_loop._predictions"}, "return_predictions=False"),
        (
            {"library": Library(name="transformers", file="trainer_pt_utils.py")},
            "preprocess_logits",
        ),
        (
            {"holder": "the workers' queue in shared memory", "library": Library(name="torch")},
            "prefetch_factor",
        ),
    ],
)
def test_a_librarys_buffer_gets_its_own_setting(fields, words):
    best = advised(moment(WEIGHTS, part(2, 800, "other arrays", **fields)), device="host").remedies
    assert words in best[0].advice
    assert best[0].saves_bytes >= 400 * MIB


def test_pieces_are_preallocated_even_if_the_peak_comes_later():
    pieces = part(2, 400, "other arrays", holder="rows in load()", shape=(1024, 256))
    whole = part(3, 400, "other arrays", source="x = pd.concat(rows)", operation="concatenate")
    later = part(7, 8, "temporaries")
    assert savings(advised(moment(pieces, whole, later), device="host")) == {"preallocation": 400}
    other = attrs.evolve(pieces, holder="columns in load()")
    assert "preallocation" not in savings(advised(moment(other, whole), device="host"))


def test_pairs_of_two_sets_are_told_from_a_data_set():
    queries, corpus = (part(1, 4, "other arrays", shape=(n, 64)) for n in (8192, 32768))
    scores = part(3, 1024, "other arrays", holder="scores", shape=(8192, 32768))
    assert savings(advised(moment(queries, corpus, scores))) == {"pairs in blocks": 896}
    assert savings(advised(moment(queries, scores))) == {"holding less": None}
    square = attrs.evolve(scores, shape=(16384, 16384))
    assert savings(advised(moment(square))) == {"holding less": None}


def test_weights_that_only_run_can_be_halved():
    top = moment(WEIGHTS, part(4, 2, "temporaries", FORWARD))
    assert savings(advised(top, steps=0)) == {"half precision": 51}
    assert savings(advised(top)) == {}


def test_a_checkpoint_that_is_loaded_beside_the_model():
    loaded = part(4, 100, "temporaries", "the loading of a checkpoint", operation="load")
    assert 'map_location="cpu"' in advice(advised(moment(WEIGHTS, loaded)), "loading in place")
    assert savings(advised(moment(WEIGHTS, loaded), device="host")) == {"loading in place": 100}


def test_a_saving_that_cannot_be_computed_is_unknown():
    top = moment(part(2, 10, "temporaries"), part(2, 900, "unexplained"))
    peak = advised(top, device="host", steps=0)
    assert savings(peak) == {"smaller chunks": None}
    assert peak.to_dict()["remedies"][0]["saves_bytes"] is None


def on_the_host(*parts):
    return advised(moment(*parts), device="host", packages=(), steps=0)


def test_a_layers_output_that_is_square_by_chance_is_not_all_pairs():
    batch = part(1, 1, "other arrays", shape=(4096, 64))
    hidden = part(2, 400, activity=FORWARD, module="model[*]", operation="relu", shape=(4096, 4096))
    peak = advised(moment(batch, hidden))
    assert "pairs in blocks" not in savings(peak)
    assert "fewer others" not in advice(peak, "a smaller batch")


@pytest.mark.parametrize(
    "held",
    [
        part(2, 900, "unexplained", source="db.execute(query)", operation="execute"),
        part(2, 900, "objects", source="Thread(target=f).start()", holder="threads running f()"),
        part(2, 900, "other arrays", source="field = rng.random(n)", holder="recent"),
        part(2, 900, "other arrays", holder="outputs in Trainer.predict()"),
    ],
)
def test_what_may_be_a_cache_or_the_jobs_state_gets_a_remedy_only_after_a_death(held):
    assert on_the_host(held).remedies == ()
    assert advised(moment(held), device="host", packages=(), steps=0, has_died=True).remedies


@pytest.mark.parametrize(
    ("library", "operation", "source", "ending"),
    [
        ("PIL", "copy", "Image.open(path).convert(mode)", "decode each image only when it is used"),
        ("numpy", "load", "...", 'np.load(mmap_mode="r") lets you'),
        (None, "load", "pickle.load(file)", "read it in chunks"),
    ],
)
def test_data_that_was_read_gets_only_its_own_librarys_way(library, operation, source, ending):
    fields = {"library": library and Library(name=library), "operation": operation}
    peak = on_the_host(part(2, 900, "other arrays", source=source, holder="data", **fields))
    assert advice(peak, "holding less").endswith(f"{ending}.")


def test_torch_load_is_not_named_for_another_librarys_checkpoint():
    loaded = part(4, 100, "temporaries", "the loading of a checkpoint", operation="load")
    assert "loading in place" not in savings(advised(moment(WEIGHTS, loaded), packages=["jax"]))


def test_nothing_is_offered_without_evidence():
    assert advised(moment(WEIGHTS, PeakPart(bytes=900 * MIB))).remedies == ()


def test_a_plugin_brings_its_own_rule_and_a_broken_one_costs_nothing():
    class Quantize:
        @hookimpl
        def stormlog_remedies(self, situation):
            replay = keeping(0.25, lambda each: each.role == "parameters")
            return [Change(name="int8", advice="Quantize \x1b[31m it.", replay=replay)]

    class Broken:
        @hookimpl
        def stormlog_remedies(self, situation):
            return [Change(name="broken", advice="", replay=lambda moment: 1 / 0)]

    with registered(Quantize(), "quantize"), registered(Broken(), "broken"):
        peak = advised(moment(WEIGHTS))
    assert savings(peak) == {"int8": 75}
    assert "\x1b" not in told(peak)

"""What tf.data's buffers and a tf.function's graph are known to hold."""

import pytest
from stormlog_jax.scenes import JAX_AND_SCIPY, play

from stormlog.plugin import Scratch
from support import MIB, ROOT

JOB = """
import tracing; exec(tracing.waiting)
import tensorflow as tf

@tf.function
def all_pairs(x):
    differences = x[:, None] - x[None]
    return tf.reduce_sum(differences)

with scene("function"):
    all_pairs.get_concrete_function(tf.TensorSpec((1024, 16)))
with scene("pipeline"):
    images = tf.data.Dataset.range(10**6).map(lambda _: tf.random.uniform((512, 512)))
    shuffled = images.shuffle(200)
    unused = images.shuffle(5000).cache()
    # The job stays in `next` until the trace has seen the full buffer.
    waited = shuffled.filter(lambda _: tf.numpy_function(lambda: traced(True), [], tf.bool))
    iterator = iter(waited.batch(4).prefetch(5))
    next(iterator)
with scene("ragged"):
    texts = tf.data.Dataset.from_tensor_slices(["a", "b"])
    next(iter(texts.cache("file").shuffle(2).prefetch(tf.data.AUTOTUNE)))
with scene("cached"):
    numbers = tf.data.Dataset.range(10**7)
    next(iter(numbers))
    for _ in zip(range(3), numbers.cache()):
        pass
    all_pairs(tf.ones((2, 2)))
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return play(tmp_path_factory.mktemp("job"), JOB, JAX_AND_SCIPY, PYTHONPATH=str(ROOT / "tests"))


def test_a_graphs_largest_tensor_has_its_line_and_shape(scenes):
    (scratch,) = scenes.recording("function").events(Scratch)
    part = scratch.parts[0]
    assert (part.bytes, part.shape, part.operation) == (64 * MIB, (1024, 1024, 16), "all_pairs")
    assert (part.role, part.location.line) == ("temporaries", scenes.line_of("differences = "))


def test_a_buffer_is_at_the_line_that_built_its_stage(scenes):
    (scratch,) = scenes.recording("pipeline").events(Scratch)
    assert {(p.holder, p.bytes // MIB, p.location.line) for p in scratch.possible[0]} == {
        ("the buffer of shuffle()", 200, scenes.line_of("shuffled = ")),
        ("the buffer of prefetch()", 20, scenes.line_of("iterator = ")),
    }
    parts = scenes.report("pipeline").peak.parts
    shuffle = next(part for part in parts if part.holder == "the buffer of shuffle()")
    assert shuffle.bytes == pytest.approx(200 * MIB, rel=0.25)


def test_elements_of_unknown_size_leave_a_shuffle_unbounded(scenes):
    (scratch,) = scenes.recording("ragged").events(Scratch)
    assert [[part.holder for part in group] for group in scratch.possible] == [
        [],
        ["the buffer of shuffle()"],
    ]


def test_batches_and_calls_are_counted_from_the_first_cache_in_memory(scenes):
    assert scenes.recording("cached").timeline("framework_calls").last == 4
    assert scenes.recording("ragged").timeline("framework_calls") is None


def test_a_cache_of_a_known_length_holds_no_more_than_that(scenes):
    (scratch,) = (each for each in scenes.recording("cached").events(Scratch) if any(each.possible))
    assert [[part.bytes for part in group] for group in scratch.possible] == [[8 * 10**7], []]

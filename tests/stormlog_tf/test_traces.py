"""What is recorded of tf.function's traces, and which jobs raise an alarm."""

import pytest
from stormlog_jax.scenes import JAX_AND_SCIPY, play

JOB = """
import random, traceback
import keras, tensorflow as tf
from tensorflow.python.eager.polymorphic_function import tracing_compilation as tracing

def scaled(x, factor=1):
    return x * factor

def sized(x, options):
    return tf.size(x)

x = tf.ones(2)

with scene("shape"):
    function = tf.function(scaled)
    for length in (20, 21, 21, 20):
        function(tf.ones((length, 32)))  # two shapes
with scene("dtype"):
    for dtype in (tf.int32, tf.bfloat16):
        function(tf.ones(2, dtype))
with scene("scalar"):
    for factor in (0.5, 0.25):
        function(x, factor)
with scene("nest"):
    function = tf.function(sized)
    for length in (2, 3):
        function(x, {"ids": [x, np.ones(length, np.int64)]})
with scene("partial"):
    for factor in (2, 3):
        tf.function(functools.partial(scaled, factor=factor))(x)
with scene("dataset"):
    for length in (2, 3):
        function(x, iter(tf.data.Dataset.from_tensors((x, tf.ones(length)))))

class Delicate:
    def __repr__(self):
        ran.append("repr")
        return ""

def fails(x):
    raise KeyError("in the job")

def observe():
    ran.clear()
    function, array, options = tf.function(sized), tf.ones(3), [Delicate(), Delicate()]
    for option in options:
        function(array, option)
    tf.debugging.disable_traceback_filtering()
    try:
        tf.function(fails, autograph=False)(x)
    except KeyError as error:
        frames = [(f.filename, f.name) for f in traceback.extract_tb(error.__traceback__)]
    return [weakref.ref(each) for each in (function, array, *options)], list(ran), frames

ran, counter = [], tracing._graph_building_time_counter
with scene("object"):
    references, *recorded = observe()
    gc.collect()
    print("alive", [reference() for reference in references])
print("same", recorded == list(observe()[1:]))
print("undone", tracing._graph_building_time_counter is counter)

with scene("step"):
    function = tf.function(scaled)
    for step in range(64):
        function(tf.ones(4 << step % 2), step)  # step
with scene("ragged"):
    for length in range(100, 164):
        function(tf.ones(length))  # ragged
with scene("lambda"):
    for step in range(64):
        tf.function(lambda x: x + step)(x)  # lambda

def model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])

with scene("models"):
    for _ in range(64):
        model().predict_on_batch(np.ones((1, 2)))  # models
with scene("sweep"):
    for _ in range(24):
        keras.backend.clear_session(free_memory=False)
        model().predict_on_batch(np.ones((1, 2)))

with scene("buckets"):
    lengths = [200 + bucket for bucket in range(16)] * 2
    for training in (0, 1):
        random.Random(training).shuffle(lengths)
        for length in [*lengths, 3]:
            function(tf.ones(length), training)
with scene("helper"):
    @tf.function
    def outer(x):
        with tf.init_scope():
            function(1, 1000)
        return [function(x, n) for n in range(70)]
    outer(x)
with scene("epochs"):
    for epoch in range(24):
        list(tf.data.Dataset.range(2).map(lambda n: n + epoch))
    only = model()
    for _ in range(24):
        only.predict(np.ones((1, 2)), verbose=0)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return play(tmp_path_factory.mktemp("tf"), JOB, JAX_AND_SCIPY, KERAS_BACKEND="tensorflow")


def test_a_trace_has_its_name_lines_and_time_and_a_cache_hit_has_no_event(job):
    first, second = job.compilations("shape")
    assert (first.subject, first.library, first.cause) == ("scaled", False, None)
    assert first.defined_at == f"{job.script}:{job.line_of('def scaled')}"
    assert first.location.line == job.line_of("# two shapes")
    assert 0 < second.duration_s <= second.time_s - first.time_s + 0.001


@pytest.mark.parametrize(
    ("scene", "subject", "cause", "detail"),
    [
        ("shape", "scaled", "shape", "x: f32[20,32] -> f32[21,32]"),
        ("dtype", "scaled", "dtype", "x: i32[2] -> bf16[2]"),
        ("scalar", "scaled", "python_scalar", "factor: 0.5 -> 0.25"),
        ("nest", "sized", "shape", "options['ids'][1]: i64[2] -> i64[3]"),
        ("dataset", "sized", "shape", "options[1]: f32[2] -> f32[3]"),
        ("partial", "scaled", "new_function", None),
        ("object", "sized", "static_argument", "options: Delicate #1 -> Delicate #3"),
    ],
)
def test_what_differed_is_named(job, scene, subject, cause, detail):
    last = job.compilations(scene)[-1]
    assert (last.subject, last.cause, last.detail) == (subject, cause, detail)
    assert last.advice


def test_the_job_sees_no_change_in_its_calls_its_tracebacks_or_what_is_freed(job):
    assert job.printed("same") == "True"
    assert job.printed("alive") == "[None, None, None, None]"
    assert job.printed("undone") == "True"


@pytest.mark.parametrize(
    ("scene", "subject", "cause", "advice"),
    [
        ("step", "scaled", "python_scalar", "tf.constant"),
        ("ragged", "scaled", "shape", "input_signature"),
        ("lambda", "<lambda>", "new_function", "outside the loop"),
        ("models", "(Model.predict_on_batch)", "new_function", "clear_session"),
    ],
)
def test_a_job_that_keeps_tracing_gets_one_finding(job, scene, subject, cause, advice):
    (finding,) = job.recompilations(scene)
    assert finding.subject.endswith(subject)
    assert (finding.cause, finding.evidence["compilations"]) == (cause, 64)
    assert finding.location.line == job.line_of(f"# {scene}")
    assert advice in finding.advice


@pytest.mark.parametrize(
    ("scene", "traces"), [("buckets", 34), ("helper", 1), ("epochs", 1), ("sweep", 24)]
)
def test_a_healthy_job_raises_no_alarm(job, scene, traces):
    assert len(job.compilations(scene)) == traces
    assert job.recompilations(scene) == []

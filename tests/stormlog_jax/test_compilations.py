"""What is recorded of each of JAX's compilations, and which jobs raise an alarm."""

import pytest
from stormlog_jax.scenes import play

JOB = """
import dataclasses, random
import jax, jax.numpy as jnp

def ones(*shape):
    return np.ones(shape, np.float32)

def scaled(x, factor):
    return x * factor

@jax.jit
def score(weights, tokens):
    return (tokens * weights).sum()

@dataclasses.dataclass(frozen=True)
class Settings:
    width: int
    rate: float

@functools.partial(jax.jit, static_argnames="settings")
def configured(x, settings):
    return x * settings.rate

@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["step"])
@dataclasses.dataclass
class State:
    w: object
    step: int

with scene("shape"):
    for length in (20, 21, 21, 20):
        score(ones(32), ones(length, 32))  # two shapes
with scene("dtype"):
    for dtype in (np.int32, np.int8):
        score(ones(2), np.ones(2, dtype))
with scene("field"):
    for rate in (0.5, 0.25):
        configured(ones(2), Settings(8, rate))
with scene("ahead"):
    for rate in (2.0, 3.0):
        configured.lower(ones(2), Settings(8, rate)).compile()
with scene("pytree"):
    double = jax.jit(lambda state: state.w * 2)
    for step in (1, 2):
        double(State(ones(2), step))
with scene("partial"):
    for factor in (2, 3):
        jax.jit(functools.partial(scaled, factor=factor))(ones(2))
with scene("method"):
    class Net:
        def apply(self, x):
            return x * 2
    net = Net()
    for length in (2, 3):
        jax.jit(net.apply)(ones(length))
with scene("pmap"):
    mapped = jax.pmap(scaled, static_broadcasted_argnums=1)
    for factor in (2, 3):
        mapped(ones(2, 4), factor)
with scene("slice"):
    row = jax.device_put(ones(9))
    for length in (5, 6):
        row[:length]
with scene("grad"):
    for length in (7, 8):
        jax.grad(score)(ones(4), ones(length, 4))
with scene("siblings"):
    pair = [jax.jit(lambda x, n=n: x + n) for n in (1, 2)]
    for length in (2, 3):
        for function in pair:
            function(ones(length))
with scene("cleared"):
    for length in (40, 41, 40):
        score.clear_cache()
        score(ones(1), ones(length))

with scene("private"):
    ran = []
    class Delicate:
        def __repr__(self):
            ran.append("repr")
            return ""
        def __getattr__(self, name):
            ran.append(name)
            raise AttributeError(name)
    function = jax.jit(lambda x, option: x + 1, static_argnums=1)
    array, options = jnp.ones(3), [Delicate(), Delicate()]
    def bare_calls():
        for option in options:
            function(array, option)
    bare_calls()
    recorded, ran[:] = list(ran), []
    references = [weakref.ref(each) for each in (array, function.__wrapped__, *options)]
    array, function, options = jnp.ones(3), jax.jit(lambda x, y: x, static_argnums=1), []
    jax.clear_caches()
    gc.collect()
    print("alive", [reference() for reference in references])
options = [Delicate(), Delicate()]
bare_calls()
print("ran", recorded == ran)
print("listeners", jax._src.monitoring.get_event_duration_listeners())

with scene("ragged"):
    for length in range(100, 164):
        score(ones(2), ones(length, 2))  # ragged
with scene("static"):
    stepped = jax.jit(scaled, static_argnums=1)
    for step in range(64):
        stepped(ones(4 << step % 2), step)  # static
with scene("lambda"):
    for step in range(64):
        jax.jit(lambda x: x + step)(ones(2))  # lambda
with scene("scan"):
    for step in range(64):
        def body(total, x):
            return total + step, x
        jax.lax.scan(body, 0.0, None, length=2)  # scan
with scene("eager"):
    for length in range(100, 164):
        jnp.negative(ones(length)) + 1  # eager

with scene("buckets"):
    lengths = [200 + bucket for bucket in range(16)] * 2
    for training in (0, 1):
        random.Random(training).shuffle(lengths)
        for length in [*lengths, 3]:
            stepped(ones(length), training)
with scene("initialisation"):
    began = time.monotonic()
    layers = [jnp.zeros((width, 3)) for width in range(300, 348)]
    time.sleep(time.monotonic() - began)
with scene("helper"):
    helper = jax.jit(scaled, static_argnums=1)
    jax.jit(lambda x: sum(helper(x[:n], n).sum() for n in range(1, 70)))(ones(70))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    quickly = "--xla_backend_optimization_level=0"
    return play(tmp_path_factory.mktemp("jax"), JOB, JAX_NUM_CPU_DEVICES="2", XLA_FLAGS=quickly)


def test_a_compilation_has_its_name_lines_and_time_and_a_cache_hit_has_no_event(job):
    first, second = job.compilations("shape")
    assert (first.subject, first.library, first.cause) == ("score", False, None)
    assert first.defined_at == f"{job.script}:{job.line_of('@jax.jit')}"
    assert first.location.line == job.line_of("# two shapes")
    assert 0 < second.duration_s <= second.time_s - first.time_s + 0.001


@pytest.mark.parametrize(
    ("scene", "subject", "cause", "detail"),
    [
        ("shape", "score", "shape", "tokens: f32[20,32] -> f32[21,32]"),
        ("dtype", "score", "dtype", "tokens: i32[2] -> i8[2]"),
        ("field", "configured", "static_argument", "settings.rate: 0.5 -> 0.25"),
        ("ahead", "configured", "static_argument", "settings.rate: 2.0 -> 3.0"),
        ("pytree", "<lambda>", "static_argument", "State's static data: (1,) -> (2,)"),
        ("partial", "scaled", "new_function", None),
        ("method", "apply", "shape", "x: f32[2] -> f32[3]"),
        ("pmap", "scaled", "static_argument", "factor: 2 -> 3"),
        ("slice", "dynamic_slice", "static_argument", "slice_sizes[0]: 5 -> 6"),
        ("siblings", "<lambda>", "shape", "x: f32[2] -> f32[3]"),
        ("cleared", "score", "other", None),
    ],
)
def test_what_differed_is_named(job, scene, subject, cause, detail):
    last = job.compilations(scene)[-1]
    assert (last.subject, last.cause, last.detail) == (subject, cause, detail)
    assert last.library == (scene == "slice")
    assert last.advice


def test_a_backward_pass_is_not_counted_as_its_function(job):
    named = [(e.subject, e.library) for e in job.compilations("grad") if "score" in e.subject]
    assert named == [("score", False), ("score (backward)", True)] * 2


def test_no_code_of_the_jobs_is_run_and_nothing_of_it_is_kept(job):
    assert "option: Delicate #" in job.compilations("private")[-1].detail
    assert job.printed("ran") == "True"
    assert job.printed("alive") == "[None, None, None, None]"
    assert job.printed("listeners") == "[]"


@pytest.mark.parametrize(
    ("scene", "subject", "cause", "advice"),
    [
        ("ragged", "score", "shape", "Pad the inputs"),
        ("static", "scaled", "static_argument", "static_argnums"),
        ("lambda", "<lambda>", "new_function", "outside the loop"),
        ("scan", "body (lax.scan)", "new_function", "Define its body once"),
        ("eager", "negative", "shape", "each operation"),
    ],
)
def test_a_job_that_keeps_compiling_gets_one_finding(job, scene, subject, cause, advice):
    (finding,) = job.recompilations(scene)
    assert (finding.subject, finding.cause) == (subject, cause)
    assert finding.location.line == job.line_of(f"# {scene}")
    assert finding.evidence["compilations"] == (128 if scene == "eager" else 64)
    assert advice in finding.advice


@pytest.mark.parametrize(
    ("scene", "compilations"), [("buckets", 34), ("initialisation", 48), ("helper", 1)]
)
def test_a_healthy_job_raises_no_alarm(job, scene, compilations):
    subjects = [event.subject for event in job.compilations(scene)]
    assert max(map(subjects.count, subjects)) == compilations
    assert job.recompilations(scene) == []

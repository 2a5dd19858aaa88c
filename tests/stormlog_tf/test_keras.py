"""Keras's batches are steps and its models are counted, on each backend, unseen by the job."""

import pytest
from stormlog_jax.scenes import JAX_AND_SCIPY, play

from stormlog.plugin import Accumulation, Compilation

JOB = """
import inspect, traceback
import keras

inputs = np.linspace(0, 1, 80, dtype=np.float32).reshape(40, 2)

class Watching(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        seen.append((batch, float(logs["loss"])))

class Failing(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        raise KeyError("in the job")

def train():
    seen.clear()
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    fit = functools.partial(model.fit, inputs, inputs[:, :1], batch_size=8, verbose=0)
    fit(epochs=2, validation_split=0.2)
    fit(callbacks=[keras.callbacks.CallbackList([Watching()])])
    try:
        fit(callbacks=[Failing()])
    except KeyError as error:
        frames = [(f.filename, f.name) for f in traceback.extract_tb(error.__traceback__)]
    return list(seen), frames, str(inspect.signature(keras.Sequential))

seen, before = [], [dict(vars(keras.Model)), dict(vars(keras.callbacks.CallbackList))]
with scene("fit"):
    recorded = train()
print("undone", before == [dict(vars(keras.Model)), dict(vars(keras.callbacks.CallbackList))])
print("same", recorded == train())

class Nested(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = keras.Sequential([keras.layers.Dense(2)])
    def build(self, shape):
        self.second = keras.Sequential([keras.layers.Dense(2)])
    def call(self, x):
        return self.second(self.first(x))

with scene("models"):
    stack = keras.Sequential([keras.Input((2,))])  # sequential
    stack.add(keras.layers.Dense(2))
    stack.add(keras.layers.Dense(2))
    keras.Model(stack.inputs, stack.outputs)  # functional
    Nested()(inputs)  # subclass
    stack.save("model.keras")
    for _ in range(2):
        keras.backend.clear_session(free_memory=False)
        keras.saving.load_model("model.keras")  # loaded

with scene("sweep"):
    for is_cleared in (True, True, False):
        if is_cleared:
            keras.backend.clear_session(free_memory=False)
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).predict(inputs[:8], verbose=0)
print("compiles", keras.backend.backend() != "torch")
"""


@pytest.fixture(scope="module", params=["tensorflow", "jax", "torch"])
def job(request, tmp_path_factory):
    others = JAX_AND_SCIPY if request.param == "tensorflow" else ["tensorflow"]
    return play(tmp_path_factory.mktemp("keras"), JOB, others, KERAS_BACKEND=request.param)


def test_each_training_batch_is_one_step(job):
    assert job.report("fit").steps == 2 * 4 + 5 + 1


def test_losses_callbacks_and_tracebacks_are_as_without_stormlog(job):
    assert job.printed("same") == "True"
    assert job.printed("undone") == "True"


def test_each_whole_model_is_reported_with_its_line(job):
    events = job.recording("models").events(Accumulation)
    kinds = ["sequential", "functional", "subclass", "loaded", "loaded"]
    assert [event.location.line for event in events] == [job.line_of(f"# {k}") for k in kinds]
    assert {event.what for event in events} == {"Keras model"}


def test_a_job_that_clears_its_session_is_not_told_to(job):
    first, *_, last = job.recording("models").events(Accumulation)
    assert "call keras.backend.clear_session()" in first.advice
    assert "process of its own" in last.advice


def test_a_new_model_is_no_mistake_after_the_session_was_cleared(job):
    causes = [event.cause for event in job.recording("sweep").events(Compilation)]
    renewals = [cause for cause in causes if cause in ("new_session", "new_function")]
    assert renewals == ["new_session", "new_function"] * (job.printed("compiles") == "True")

"""TensorFlow's global profiler, and its helpers for Keras."""

import functools
from typing import Any

import numpy as np

from stormlog._profilers.profiling import loops, require
from stormlog._profilers.profiling.global_profiler import GlobalProfiler
from stormlog._profilers.profiling.ticker import check_positive
from stormlog.tensorflow.profiler import ProfileResult, TFMemoryProfiler

__all__ = [
    "ProfiledLayer",
    "TensorFlowProfiler",
    "clear_global_profiler",
    "get_global_profiler",
    "profile_context",
    "profile_function",
    "profile_keras_training",
    "profile_model",
    "set_global_profiler",
]

_global = GlobalProfiler(TFMemoryProfiler)
get_global_profiler = _global.get_global_profiler
set_global_profiler = _global.set_global_profiler
clear_global_profiler = _global.clear_global_profiler
profile_function = _global.profile_function
profile_context = _global.profile_context


def _train_on(model: Any, batch: Any) -> None:
    # A model's own step needs no compiling, and runs eagerly, so that its layers can be profiled.
    if hasattr(model, "train_step"):
        model.train_step(batch)
    else:
        model.train_on_batch(*batch if isinstance(batch, tuple | list) else (batch,))


class TensorFlowProfiler:
    """Profiles whole loops of a Keras model. Its `profiler` becomes the global one."""

    def __init__(self, device: str | None = None) -> None:
        self.profiler = TFMemoryProfiler(device)
        set_global_profiler(self.profiler)

    def profile_training(
        self, model: Any, dataset: Any, epochs: int = 1, steps_per_epoch: int | None = None
    ) -> None:
        """Call `model.train_step`, in regions named `training`, `epoch_N` and `step_N`."""
        step = functools.partial(_train_on, model)
        loops.train(self.profiler, step, dataset, epochs, steps_per_epoch)

    def profile_inference(self, model: Any, data: Any, batch_size: int = 32) -> None:
        """Run the model on batches of an array, a list or an unbatched `tf.data.Dataset`."""
        check_positive("batch_size", batch_size)
        tf = require("tensorflow")
        if isinstance(data, tf.data.Dataset):
            data = data.batch(batch_size)
        elif isinstance(data, list | tuple):
            data = [data[start : start + batch_size] for start in range(0, len(data), batch_size)]

        def predict(batch: Any) -> None:
            is_array = isinstance(batch, np.ndarray)
            model(tf.convert_to_tensor(batch) if is_array else batch, training=False)

        loops.infer(self.profiler, predict, data, batch_size)

    def get_results(self) -> ProfileResult:
        """What has been measured since the start or the last `reset`."""
        return self.profiler.get_results()

    def reset(self) -> None:
        """Forget all that was measured."""
        self.profiler.reset()


class ProfiledLayer:
    """Profiles a layer's `call` as `layer_NAME` from now on, and stands in for the layer."""

    def __init__(
        self, layer: Any, profiler: TFMemoryProfiler | None = None, name: str | None = None
    ) -> None:
        self.layer, self.name = layer, name or layer.name
        self.profiler = profiler or get_global_profiler()
        # Profiling a model again must not count each call twice.
        call = getattr(layer.call, "_unprofiled", layer.call)
        profiled = self.profiler.profile_function(call, name=f"layer_{self.name}")
        profiled._unprofiled = call
        layer.call = profiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "layer":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.layer, name)


def profile_model(model: Any, profiler: TFMemoryProfiler | None = None) -> Any:
    """Profile each layer of `model`, and return it. In a graph, only the tracing is seen."""
    for index, layer in enumerate(model.layers):
        ProfiledLayer(layer, profiler, f"{layer.name}_{index}")
    return model


def profile_keras_training(
    model: Any,
    x_train: Any,
    y_train: Any,
    epochs: int = 1,
    batch_size: int = 32,
    validation_data: Any = None,
    profiler: TFMemoryProfiler | None = None,
) -> None:
    """Train a compiled model on arrays, with a region for each epoch, step and validation."""
    check_positive("batch_size", batch_size)
    region = (profiler or get_global_profiler()).profile_context
    batches = require("tensorflow").data.Dataset.from_tensor_slices((x_train, y_train))
    with region("keras_training"):
        for epoch in range(epochs):
            with region(f"epoch_{epoch}"):
                with region("training_batches"):
                    for batch in batches.batch(batch_size):
                        with region("train_step"):
                            _train_on(model, batch)
                if validation_data is not None:
                    is_pair = isinstance(validation_data, tuple | list)
                    with region("validation"):
                        model.evaluate(
                            *validation_data if is_pair else [validation_data], verbose=0
                        )

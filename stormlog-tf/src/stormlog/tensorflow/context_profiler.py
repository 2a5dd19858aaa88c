"""Profile Keras models, and use TensorFlow's global profiler."""

from stormlog.tensorflow._profilers.context import (
    ProfiledLayer,
    TensorFlowProfiler,
    clear_global_profiler,
    get_global_profiler,
    profile_context,
    profile_function,
    profile_keras_training,
    profile_model,
    set_global_profiler,
)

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

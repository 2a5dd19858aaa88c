"""Stormlog's TensorFlow plugin."""

from typing import TYPE_CHECKING

from stormlog._base import lazy as _lazy
from stormlog._base.version import __version__

if TYPE_CHECKING:
    from stormlog.tensorflow._callback import KerasCallback as KerasCallback
    from stormlog.tensorflow._estimate import estimate
    from stormlog.tensorflow.analyzer import GapFinding as TensorFlowGapFinding
    from stormlog.tensorflow.analyzer import MemoryAnalyzer as TensorFlowAnalyzer
    from stormlog.tensorflow.context_profiler import TensorFlowProfiler
    from stormlog.tensorflow.profiler import TFMemoryProfiler
    from stormlog.tensorflow.tracker import MemoryTracker as TensorFlowMemoryTracker
    from stormlog.tensorflow.utils import get_system_info
    from stormlog.tensorflow.visualizer import MemoryVisualizer as TensorFlowVisualizer

# Without the callback, since `import *` would then load Keras.
__all__ = [
    "TFMemoryProfiler",
    "TensorFlowAnalyzer",
    "TensorFlowGapFinding",
    "TensorFlowMemoryTracker",
    "TensorFlowProfiler",
    "TensorFlowVisualizer",
    "__version__",
    "estimate",
    "get_system_info",
]

# Names load on first use, so that importing this package does not import TensorFlow.
_HOMES = {
    "TFMemoryProfiler": "profiler",
    "TensorFlowAnalyzer": "analyzer:MemoryAnalyzer",
    "TensorFlowGapFinding": "analyzer:GapFinding",
    "TensorFlowMemoryTracker": "tracker:MemoryTracker",
    "TensorFlowProfiler": "context_profiler",
    "TensorFlowVisualizer": "visualizer:MemoryVisualizer",
    "estimate": "_estimate",
    "get_system_info": "utils",
}
__getattr__ = _lazy.loader(__name__, _HOMES | {"KerasCallback": "_callback"})


def __dir__() -> list[str]:
    return _lazy.listed(__all__)

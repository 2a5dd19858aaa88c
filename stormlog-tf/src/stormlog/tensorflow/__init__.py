"""Stormlog's TensorFlow plugin."""

from typing import TYPE_CHECKING

from stormlog import __version__
from stormlog.plugin import lazy_imports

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
__getattr__, __dir__ = lazy_imports(globals())

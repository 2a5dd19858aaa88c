"""Timeline markers, as in Stormlog 0.4."""

from stormlog._profilers.formats.markers import (
    TimelineMarker,
    derive_session_timeline_markers,
    derive_timeline_markers,
    timeline_marker_to_dict,
)

__all__ = [
    "TimelineMarker",
    "derive_session_timeline_markers",
    "derive_timeline_markers",
    "timeline_marker_to_dict",
]

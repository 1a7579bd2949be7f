"""Pictures, audio and video to text and feature rows. Knows no model, processor or data set."""

from hf_camib.media.clip import streams_offered, times_known
from hf_camib.media.extractor import MediaExtractor
from hf_camib.media.settings import MediaSettings

__all__ = ["MediaExtractor", "MediaSettings", "streams_offered", "times_known"]

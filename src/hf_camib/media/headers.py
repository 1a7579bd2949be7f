"""What a file's header shows, with nothing decoded."""

from typing import Any

from hf_camib.media.decoding import open_demuxer
from hf_camib.media.files import download, find_file
from hf_camib.media.pictures import open_picture
from hf_camib.runtime.errors import error_context


def describe(value: Any, key: str) -> dict[str, Any]:
    """The `format`, size in `bytes`, `seconds` and content `digest` of an example's `image`, `audio` or `video`."""
    file, seconds = find_file(key, value, download), None
    if key == "image":
        with open_picture(file) as image:
            parts = [image.format, image.mode, f"{image.width}x{image.height}"]
    else:
        with error_context(file.name), open_demuxer(file) as demuxer:
            parts = [demuxer.format.partition(",")[0], *map(_describe_track, demuxer.checked_tracks())]
            seconds = (demuxer.container.duration or 0) / 1e6 or None
    return {"format": ", ".join(filter(None, parts)), "bytes": file.size, "seconds": seconds, "digest": file.digest()}


def _describe_track(track: Any) -> str:
    codec = track.cctx
    if track.type == "audio":
        return f"{codec.name} {codec.sample_rate} Hz {codec.layout.name}"
    shape = f"{codec.width}x{codec.height} (pixel aspect {track.sample_aspect_ratio or 1})"
    return f"{codec.name} {shape} {float(track.guessed_rate or 0):.4g} fps"

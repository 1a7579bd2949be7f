"""A span of an audio or video file to mono samples and sampled frames, through PyAV."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hf_camib.media.files import MediaFile
from hf_camib.media.pictures import MAX_PIXELS, TOO_MANY_PIXELS, resize_square
from hf_camib.media.settings import SAMPLE_RATE
from hf_camib.media.sound import mid_and_side, to_mono
from hf_camib.runtime.errors import InputError, error_context

MAX_SECONDS = 120.0
END_SLACK = 0.5  # Seconds by which `end` may pass the recording's, since tables round their times.
# Containers that hold their own data. Playlists and concat scripts name other files, so they are not here.
FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,wav,w64,aiff,au,caf,flac,mp3,aac,ac3,eac3,amr,nistsphere"
# These state no length, so FFmpeg guesses one from the bit rate.
GUESSED_LENGTH = ("aac", "ac3", "eac3", "amr")
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
CUT_OFF = "cut off: it holds less than its header promises. Copy or download it again."


@dataclass(frozen=True)
class Segment:
    """A checked span of a file, in seconds from the file's beginning."""

    source: MediaFile
    start: float
    end: float

    @classmethod
    def probe(cls, source: MediaFile, start: float, end: float | None) -> "Segment":
        """Check the file and the limits from its headers and packets, without decoding the span."""
        with _open(source) as container:
            tracks = [track for track in (_sound_track(container), _picture_track(container)) if track is not None]
            if not tracks:
                raise InputError("holds neither sound nor moving pictures.")
            for track in tracks:
                _check_track(track)
            stated = _stated_length(container)
            if stated is not None and start >= stated:
                raise InputError(f"'start' is {start:g}, but the recording lasts {stated:.2f} s. Give seconds.")
            stop = stated if end is None else end
            if stop is not None:  # Some containers count their length from zero, not from their first packet.
                _check_length(stop - start - (_origin(container) if end is None else 0))
            reached = _scan(container, tracks, start, start + MAX_SECONDS if end is None else end)
            # The last frame of a slow video may state no duration.
            slack = 0.25 + max(1 / float(getattr(track, "guessed_rate", None) or math.inf) for track in tracks)
            if stated is not None and reached + _origin(container) < min(stated, end or stated) - slack:
                raise InputError(CUT_OFF)
            if reached <= start:
                raise InputError(f"holds nothing after {start:g} s.")
            if end is not None and end > reached + END_SLACK:
                raise InputError(f"'end' is {end:g}, but the recording lasts {reached:.2f} s. Give seconds.")
            stop = min(reached, stop or reached)
            _check_length(stop - start)
            return cls(source, start, stop)

    def samples(self) -> NDArray[np.float32]:
        """Mono sound at `SAMPLE_RATE` whose first sample is at `start`. Empty if there is no sound track."""
        import av

        sound = np.zeros((round((self.end - self.start) * SAMPLE_RATE), 2), dtype=np.float32)
        with _open(self.source) as container:
            track = _sound_track(container)
            if track is None:
                return sound[:0, 0]
            timed = itertools.takewhile(lambda pair: pair[0] < self.end + 0.1, _decode(container, track, self.start))
            # A resampler takes one format, and broadcasts change theirs on the way.
            for _, run in itertools.groupby(timed, lambda pair: (pair[1].rate, pair[1].layout.name)):
                resampler, position = av.AudioResampler(format="flt", rate=SAMPLE_RATE), None
                for time, frame in itertools.chain(run, [(math.nan, None)]):
                    due = (time - self.start) * SAMPLE_RATE
                    if position is None or due > position + SAMPLE_RATE / 10:  # A gap in the track stays a gap.
                        position = round(due)
                    for piece in resampler.resample(frame):
                        mixed = mid_and_side(piece.to_ndarray().reshape(piece.samples, -1))
                        first, last = np.clip([position, position + len(mixed)], 0, len(sound))
                        sound[first:last] = mixed[first - position : last - position]
                        position += len(mixed)
        return to_mono(sound)

    def frames(self, times: Sequence[float], side: int) -> list[Image.Image]:
        """What is on screen at each of the rising `times`, upright and `side` square. Empty if there is no picture."""
        with _open(self.source) as container:
            track = _picture_track(container)
            if track is None:
                return []
            track.cctx.thread_type = "AUTO"
            track.cctx.options = dict(DECODER_OPTIONS)
            timed = _decode(container, track, times[0])
            coming = shown = next(timed, None)
            if shown is None:
                raise InputError("none of its frames can be decoded. Replace the file.")
            pictures = []
            for time in times:
                while coming is not None and coming[0] <= time + 1e-3:
                    shown, coming = coming, next(timed, None)
                pictures.append(resize_square(shown[1].to_image().rotate(shown[1].rotation, expand=True), side))
            return pictures


@contextmanager
def _open(source: MediaFile) -> Iterator[Any]:
    import av

    # FFmpeg gets an open file, never a name, and no protocol with which to open another.
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none", **DECODER_OPTIONS}
    with error_context(source.name), source.open() as file:
        _check_riff_size(file)
        try:
            container = av.open(file, "r", options=options)
        except (av.FFmpegError, OSError) as error:
            known = "MP4, MOV, MKV, WebM, AVI, WAV, FLAC, MP3 or Ogg"
            raise InputError(f"cut off, or not an audio or video file such as {known}.") from error
        with container:
            try:
                yield container
            except av.FFmpegError as error:
                raise InputError(f"cut off or damaged ({error.strerror}). Replace the file.") from error


def _check_riff_size(file: BinaryIO) -> None:
    """FFmpeg takes a cut WAV or AVI file for a short one. Sizes near 2 GiB or 4 GiB are a live writer's "unknown"."""
    header, size = file.read(8), file.seek(0, io.SEEK_END)
    file.seek(0)
    if header.startswith(b"RIFF") and size + 64 < int.from_bytes(header[4:], "little") < 0x7FFF0000:
        raise InputError(CUT_OFF)


def _check_track(track: Any) -> None:
    if track.cctx is None:
        raise InputError(f"its {track.type} is in an unknown encoding. Convert it to H.264 and AAC.")
    # A decoder that meets too many pixels leaves the size at zero.
    if track.type == "video" and not 0 < track.cctx.width * track.cctx.height <= MAX_PIXELS:
        raise InputError(f"its frames are damaged, or {TOO_MANY_PIXELS}")


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"longer than the limit of {MAX_SECONDS:g} s a clip. Pick a span with 'start' and 'end'.")


def _sound_track(container: Any) -> Any:
    return container.streams.best("audio")


def _picture_track(container: Any) -> Any:
    from av.stream import Disposition

    return next((track for track in container.streams.video if Disposition.attached_pic not in track.disposition), None)


def _origin(container: Any) -> float:
    return (container.start_time or 0) / 1e6


def _stated_length(container: Any) -> float | None:
    # An MP3 file states its length in the same header as its starting delay.
    guessed = container.format.name in GUESSED_LENGTH or (container.format.name == "mp3" and not container.start_time)
    return container.duration / 1e6 if container.duration and not guessed else None


def _seek(container: Any, track: Any, time: float) -> None:
    container.seek(int((time + _origin(container)) / track.time_base), stream=track)


def _scan(container: Any, tracks: list[Any], start: float, stop: float) -> float:
    """Read packets from `start` until a little past `stop`, and return the latest time that they reach."""
    if start > 1:
        _seek(container, tracks[-1], start - 1)
    reached, origin, indexed = 0.0, _origin(container), "mov" in container.format.name
    for packet in _packets(container):
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None:
            continue
        if packet.is_corrupt and indexed:
            raise InputError(CUT_OFF)
        time = float(stamp * packet.time_base) - origin
        reached = max(reached, time + float((packet.duration or 0) * packet.time_base))
        if time > stop + 1:
            break
    return reached


def _decode(container: Any, track: Any, start: float) -> Iterator[tuple[float, Any]]:
    """Frames with their times, from one at or before `start`."""
    # Sound needs a run-up. Formats with no index land between key frames, and need a longer one.
    for attempt, run_up in enumerate((1.0, 15.0, math.inf)):
        if attempt or start > run_up:
            _seek(container, track, max(start - run_up, 0))
        timed = _timed(container, track, start)
        first = next(timed, None)
        if start <= run_up or (first is not None and first[0] <= start):
            break
    if first is not None:
        yield first
        yield from timed


def _timed(container: Any, track: Any, start: float) -> Iterator[tuple[float, Any]]:
    import av

    time, origin = 0.0, _origin(container)
    for index, packet in enumerate(_packets(container, track)):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # A seek may land inside a frame, which spoils the first packets of the run-up.
            if index and packet.pts is not None and packet.pts * packet.time_base - origin >= start:
                raise
            continue
        for frame in frames:
            time = time if frame.time is None else frame.time - origin
            yield time, frame


def _packets(container: Any, *tracks: Any) -> Iterator[Any]:
    try:
        yield from container.demux(*tracks)
    except IndexError as error:  # PyAV's answer to a track that the header does not list.
        raise InputError("damaged: a track appears part of the way through. Convert it to MP4.") from error

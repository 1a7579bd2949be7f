"""Small generated clips."""

from fractions import Fraction

import av
import numpy as np


def tone(seconds, rate=16_000, pitch=440.0):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def grey_ramp(count, step=4):
    """Frames whose brightness is `step` times their index."""
    return [np.full((32, 48, 3), step * index % 256, dtype=np.uint8) for index in range(count)]


def write_clip(
    path,
    *,
    sound=None,
    frames=None,
    rate=16_000,
    layout="mono",
    fps=8,
    rotation=0,
    audio_codec=None,
    video_codec="libx264",
    cover=False,
    options=None,
):
    """Write mono `sound` to every channel, and RGB `frames`, in the container that the suffix names."""
    with av.open(str(path), "w", options=options or {}) as container:
        if frames is not None:
            video = container.add_stream(video_codec, rate=Fraction(fps))
            video.cctx.height, video.cctx.width = frames[0].shape[:2]
            video.cctx.pix_fmt = "rgb24" if video_codec == "png" else "yuv420p"
            video.cctx.gop_size = 24
            if rotation:
                video.set_display_rotation(rotation)
            if cover:
                video.disposition = av.stream.Disposition.attached_pic
        if sound is not None:
            audio = container.add_stream(audio_codec or container.default_audio_codec, rate=rate, layout=layout)
        packets = []
        if frames is not None:
            for frame in [*(av.VideoFrame.from_ndarray(pixels) for pixels in frames), None]:
                packets += video.encode(frame)
        if sound is not None:
            samples = np.repeat(np.asarray(sound, dtype=np.float32), av.AudioLayout(layout).nb_channels)
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout=layout)
            frame.sample_rate, frame.pts = rate, 0
            packets += [*audio.encode(frame), *audio.encode(None)]
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return str(path)


def write_talk(path, seconds=2.0, pitch=440.0, **options):
    """A clip with both a tone and moving pictures."""
    frames = grey_ramp(round(seconds * 8), step=1 + int(pitch) % 7)
    return write_clip(path, sound=tone(seconds, pitch=pitch), frames=frames, **options)

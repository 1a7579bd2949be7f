"""Everything that decides the features. A checkpoint stores it, so that later defaults cannot change them."""

from dataclasses import dataclass, field

from hf_camib.example import STREAMS
from hf_camib.runtime.errors import InputError

SAMPLE_RATE = 16_000
# The setting that names the encoder of each stream, and the other settings that its rows depend on.
ENCODER_OF = {"acoustic": "speech_backbone", "visual": "vision_backbone"}
OPTIONS_OF = {
    "speech_backbone": ("aligned", "speech_layer", "speech_rows_per_second", "max_speech_rows"),
    "vision_backbone": ("aligned", "frames_per_second", "max_frames", "patch_grid"),
    "transcriber": ("aligned", "language"),
}
# Raise this when the same settings start to give other features, and keep the old behaviour for old checkpoints.
VERSION = 1


@dataclass(frozen=True)
class MediaSettings:
    streams: tuple[str, ...] = STREAMS  # Empty for a text model, which only transcribes.
    vision_backbone: str = "facebook/dinov2-small"
    speech_backbone: str = "facebook/wav2vec2-base-960h"
    transcriber: str = "openai/whisper-tiny"
    aligned: bool = False  # One row a word.
    revisions: dict[str, str] = field(default_factory=dict)  # By model name: a commit, or a hash of a folder.
    language: str | None = "en"  # None lets Whisper detect it, which is unreliable on short clips.
    speech_layer: int = 3
    speech_rows_per_second: float = 5.0
    max_speech_rows: int = 100
    frames_per_second: float = 1.0
    max_frames: int = 16
    patch_grid: int = 2  # A frame's patches are averaged over this many rows and columns of regions.
    version: int = VERSION

    def __post_init__(self) -> None:
        if not set(self.streams) <= set(STREAMS):
            raise InputError(f"'streams' must be a list of some of {', '.join(STREAMS)}, but is {self.streams!r}.")
        object.__setattr__(self, "streams", tuple(stream for stream in STREAMS if stream in self.streams))
        for role in OPTIONS_OF:
            object.__setattr__(self, role, str(getattr(self, role)))
        for name in (*OPTIONS_OF["speech_backbone"], *OPTIONS_OF["vision_backbone"]):
            if name != "aligned" and not getattr(self, name) > 0:
                raise InputError(f"{name!r} must be above 0, but is {getattr(self, name)}.")
        if self.version != VERSION:
            raise InputError(f"These media settings have version {self.version}, not {VERSION}. Upgrade hf-camib.")

    @property
    def roles(self) -> list[str]:
        """The settings that name a model which may be needed. Any caller may leave out the transcript."""
        return [*(ENCODER_OF[stream] for stream in self.streams), "transcriber"]

"""Everything that decides the features. A checkpoint stores it, so that later defaults cannot change them."""

from dataclasses import dataclass, field

from hf_camib.example import STREAMS
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.ranges import POSITIVE, POSITIVE_COUNT, check_ranges

SAMPLE_RATE = 16_000
# The setting that names the encoder of each stream, and the other settings that its rows depend on.
ENCODER_OF = {"acoustic": "speech_backbone", "visual": "vision_backbone"}
OPTIONS_OF = {
    "speech_backbone": ("aligned", "speech_layer", "speech_rows_per_second", "max_speech_rows"),
    "vision_backbone": ("aligned", "frames_per_second", "max_frames", "patch_grid"),
    "transcriber": ("aligned", "language"),
}
RANGES = dict.fromkeys(("speech_rows_per_second", "frames_per_second"), POSITIVE)
RANGES |= dict.fromkeys(("speech_layer", "max_speech_rows", "max_frames", "patch_grid"), POSITIVE_COUNT)
# Raise this when the same settings start to give other features, and keep the old behaviour for old checkpoints.
# Version 1 runs every model in float32.
VERSION = 2


@dataclass(frozen=True)
class MediaSettings:
    streams: tuple[str, ...] = STREAMS  # Empty for a text model, which only transcribes.
    vision_backbone: str = "google/siglip-base-patch16-224"
    speech_backbone: str = "openai/whisper-small"
    transcriber: str | None = "openai/whisper-tiny"  # None for a model that reads no text.
    aligned: bool = False  # One row a word.
    revisions: dict[str, str] = field(default_factory=dict)  # By model name: a commit, or a hash of a folder.
    language: str | None = "en"  # None lets Whisper detect it, which is unreliable on short clips.
    speech_layer: int | None = None  # None: the upper half of Whisper's layers side by side, or wav2vec2's third.
    speech_rows_per_second: float = 1.0
    max_speech_rows: int = 32
    frames_per_second: float = 1.0
    max_frames: int = 16
    patch_grid: int | None = None  # None: the model's pooled output. N: its patches' means over N x N regions.
    version: int = VERSION

    def __post_init__(self) -> None:
        if not set(self.streams) <= set(STREAMS):
            raise InputError(f"'streams' must be a list of some of {', '.join(STREAMS)}, but is {self.streams!r}.")
        object.__setattr__(self, "streams", tuple(stream for stream in STREAMS if stream in self.streams))
        for role in OPTIONS_OF:
            if getattr(self, role) is not None:
                object.__setattr__(self, role, str(getattr(self, role)))
        check_ranges({name: value for name, value in vars(self).items() if value is not None}, RANGES)
        if self.version not in range(1, VERSION + 1):
            raise InputError(f"These media settings have version {self.version}, not {VERSION}. Upgrade hf-camib.")

    @property
    def roles(self) -> list[str]:
        """The settings that name a model which may be needed. Any caller may leave out the transcript."""
        return [*(ENCODER_OF[stream] for stream in self.streams), *(["transcriber"] if self.transcriber else [])]

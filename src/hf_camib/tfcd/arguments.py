"""TFCD's settings as command-line flags."""

from dataclasses import dataclass
from pathlib import Path

from hf_camib.runtime.flags import flag
from hf_camib.tfcd.config import MASKINGS, METHODS, TFCDConfig


@dataclass
class TFCDArguments:
    tfcd_method: str = flag("How TFCD's weights are chosen.", "shrunk", choices=METHODS)
    tfcd_alpha: float | None = flag("The weight of the label bias, for the fixed method.")
    tfcd_beta: float | None = flag("The weight of the word bias, for the fixed method.")
    tfcd_label_bias: bool = flag("Subtract the label bias.", True)
    tfcd_word_bias: bool = flag("Subtract the word bias.", True)
    tfcd_masking: str = flag("Which words the word-bias pass hides.", "lexicon", choices=MASKINGS)
    tfcd_lexicon: str | None = flag("A file of main-content words, one a line. By default, VADER's.")

    def config(self) -> TFCDConfig:
        settings = {name.removeprefix("tfcd_"): value for name, value in vars(self).items()}
        if self.tfcd_lexicon is not None:
            settings["lexicon"] = Path(self.tfcd_lexicon).read_text(encoding="utf-8-sig").split()
        return TFCDConfig(**settings)

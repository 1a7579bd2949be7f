"""TFCD's settings as command-line flags."""

from dataclasses import dataclass

from hf_camib.processing.shortcut_words import read_word_list, read_words
from hf_camib.runtime.flags import flag
from hf_camib.tfcd.config import MASKINGS, METHODS, TFCDConfig


@dataclass
class TFCDArguments:
    tfcd_method: str = flag("How TFCD's weights are chosen.", "shrunk", choices=METHODS)
    tfcd_alpha: float | None = flag("The weight of the label bias, for the fixed method.")
    tfcd_beta: float | None = flag("The weight of the word bias, for the fixed method.")
    tfcd_label_bias: bool = flag("Subtract the label bias.", True)
    tfcd_word_bias: bool = flag("Subtract the word bias, and on a new domain allow offsets for words.", True)
    tfcd_offsets: bool | None = flag("Offset the model's lean on a new domain. On for calibrate, and off for train.")
    tfcd_masking: str = flag("Which words the word-bias pass hides.", "lexicon", choices=MASKINGS)
    tfcd_lexicon: str | None = flag("A file of main-content words, one a line. By default, VADER's.")
    shortcut_words: list[str] | None = flag("Words, hashtags or emoji to remove from every input, or a file of them.")

    def config(self, in_domain: bool = False) -> TFCDConfig:
        """`in_domain` says that the calibration rows are known to be like the training rows."""
        settings = {name.removeprefix("tfcd_"): value for name, value in vars(self).items()}
        if self.tfcd_offsets is None:
            settings["offsets"] = not in_domain
        if self.tfcd_lexicon is not None:
            settings["lexicon"] = read_word_list(self.tfcd_lexicon)
        settings["shortcut_words"] = read_words(self.shortcut_words or ())
        return TFCDConfig(**settings)

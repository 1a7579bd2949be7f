"""Writes MOSI's real text with a generated shortcut, which follows the label in training and not in test.

python benchmarks/controlled_shortcut.py MOSI_DIR OUT
hf-camib study --dataset OUT/word.jsonl --label_range -3 3 ...

In `word.jsonl` the shortcut is a weekday at the end of the text; in `acoustic.jsonl`, the mean of one feature.
It agrees with the label's sign in 90% of training rows and, at random, in half of the test rows. Validation follows
training, as it does when a shortcut goes unnoticed; `--shifted_validation` makes it follow test.
"""

import argparse
from pathlib import Path

import numpy as np

from hf_camib import load_benchmark
from hf_camib.data.tables import write_records

WORDS = {1: "monday", -1: "thursday"}
WIDTH = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--shifted_validation", action="store_true")
    arguments = parser.parse_args()
    agreement = {"train": 0.9, "validation": 0.5 if arguments.shifted_validation else 0.9, "test": 0.5}
    random, with_word, with_sound = np.random.default_rng(0), [], []
    for split, rows in load_benchmark("mosi", arguments.data_dir).items():
        for row in rows:
            sign = int(np.sign(row["label"]) or random.choice([-1, 1]))
            cue = sign if random.random() < agreement[split] else -sign
            kept = {"id": row["id"], "split": split, "label": row["label"], "text": row["text"]}
            sound = random.normal(size=(len(row["text"].split()), WIDTH)) + 2 * cue * np.eye(WIDTH)[0]
            with_word.append(kept | {"text": f"{row['text']} {WORDS[cue]}"})
            with_sound.append(kept | {"acoustic": sound.round(3).tolist()})
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    write_records(arguments.output_dir / "word.jsonl", with_word)
    write_records(arguments.output_dir / "acoustic.jsonl", with_sound)


if __name__ == "__main__":
    main()

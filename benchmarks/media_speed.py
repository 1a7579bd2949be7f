"""Seconds that a warm pipeline takes for each clip, beside its playing time, for pictures and for a recording."""

import argparse
from pathlib import Path

from transformers import pipeline
from workload import DEVICE, build, now, print_table

from hf_camib.media import MediaSettings, describe

TRANSCRIPT = "Oh, that is just what I needed to hear this morning."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a folder of .mp4 files")
    parser.add_argument("pictures", type=Path, help="a folder of .jpg files")
    parser.add_argument("--recording", type=Path, help="a long audio or video file, to score by utterance")
    arguments = parser.parse_args()
    clips, pictures = sorted(arguments.clips.glob("*.mp4")), sorted(arguments.pictures.glob("*.jpg"))[:32]
    sample = [{"text": TRANSCRIPT, "video": clips[0]}]
    model, processor = build("deberta", sample, 512, media=MediaSettings())
    detect = pipeline("multimodal-sarcasm", model=model.eval(), processor=processor, device=DEVICE)
    detect([*sample, {"video": clips[0]}])
    detect(sample)

    def seconds(inputs: object) -> float:
        start = now()
        detect(inputs)
        return now() - start

    table = []
    for clip in clips:
        playing = describe(clip, "video")["seconds"]
        times = (seconds({"text": TRANSCRIPT, "video": clip}), seconds({"video": clip}))
        table.append([clip.name, f"{playing:.1f} s", *(f"{time:.2f} s ({time / playing:.2f}x)" for time in times)])
    each = seconds([{"text": TRANSCRIPT, "image": picture} for picture in pictures]) / len(pictures)
    table.append([f"A picture, of {len(pictures)}", "", f"{each:.2f} s", ""])
    if recording := arguments.recording:
        playing, start = describe(recording, "video")["seconds"], now()
        count = len(list(detect.timeline(recording)))
        time = now() - start
        table.append([f"{count} utterances", f"{playing:.0f} s", "", f"{time:.0f} s ({time / playing:.2f}x)"])
    print_table(["Input", "Playing time", "With a transcript", "Without"], table)


if __name__ == "__main__":
    main()

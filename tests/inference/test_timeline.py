import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, pipeline

from hf_camib import CamibConfig, CamibForSequenceClassification, CamibProcessor, InputError
from hf_camib.media import MediaSettings
from tests import tiny
from tests.media.clips import tone, write_clip
from tests.media.encoders import VERSION_1, save_tiny_encoders

CUES = [(0.0, 1.0, "a bad day"), (1.0, 2.0, "the film"), (2.0, 3.0, "very good"), (3.0, 4.0, "not great")]
SRT = "".join(
    f"{at}\n00:00:0{start:.0f},000 --> 00:00:0{end:.0f},000\n{text}\n\n" for at, (start, end, text) in enumerate(CUES)
)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    path = tmp_path_factory.mktemp("talks") / "talk.wav"
    write_clip(path, sound=np.concatenate([tone(1, pitch=pitch) for pitch in (200, 900, 400, 2000)]))
    path.with_suffix(".srt").write_text(SRT)
    return path


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return MediaSettings(**save_tiny_encoders(tmp_path_factory.mktemp("encoders")), **VERSION_1, streams=["acoustic"])


def clips(talk):
    return [{"audio": str(talk), "start": start, "end": end, "text": text} for start, end, text in CUES]


def listener(talk, media, tokenizer):
    torch.manual_seed(0)
    processor = CamibProcessor.fit(tokenizer, [clip | {"context": "so"} for clip in clips(talk)], media=media)
    text = {"text_config": tiny.text_config()} if tokenizer else {"reads_text": False}
    model = CamibForSequenceClassification(CamibConfig(streams=processor.stream_shapes, fusion_size=12, **text))
    torch.nn.init.normal_(model.head[-1].weight)
    return pipeline("multimodal-classification", model=model, processor=processor)


def scores(rows):
    return [float(row["score"]) for row in rows]


@pytest.mark.parametrize("reads_text", [True, False])
def test_each_utterance_gets_the_answer_of_its_clip_with_the_earlier_ones_as_context(talk, media, reads_text):
    detect = listener(talk, media, tiny.tokenizer() if reads_text else None)
    found = detect.timeline(talk, talk.with_suffix(".srt"))
    assert [(row["start"], row["end"], row["text"]) for row in found] == CUES
    texts = [text for _, _, text in CUES]
    cut = [clip | {"context": texts[max(at - 2, 0) : at]} for at, clip in enumerate(clips(talk))]
    assert scores(found) == pytest.approx(scores(detect(cut)), abs=1e-4)
    assert len(set(np.round(scores(found), 3))) == 4
    assert all(row.keys() == {"start", "end", "text", "label", "score"} for row in found)
    alone = detect.timeline(talk, talk.with_suffix(".srt"), context_turns=0, top_k=None)
    assert scores(alone) == pytest.approx(scores(detect(clips(talk))), abs=1e-4)
    assert sum(alone[0]["scores"].values()) == pytest.approx(1)


def test_the_command_writes_a_timeline_for_a_recording_or_a_folder(talk, tmp_path, said):
    classifier = AutoModelForSequenceClassification.from_config(tiny.text_config("bert"))
    detect = pipeline("multimodal-sentiment", model=classifier, tokenizer=tiny.tokenizer())
    detect.save_pretrained(model := tmp_path / "model")
    tiny.command("predict", model, talk, "--subtitles", talk.with_suffix(".srt"), "--output", tmp_path / "one.csv")
    found = tiny.read_csv(tmp_path / "one.csv")
    assert list(found[0])[:5] == ["start", "end", "text", "prediction", "score"]
    assert scores(found) == pytest.approx(scores(detect([text for _, _, text in CUES])), abs=1e-6)

    (folder := tmp_path / "talks").mkdir()
    for name in ("a", "b"):
        (folder / f"{name}.wav").write_bytes(talk.read_bytes())
        (folder / f"{name}.srt").write_text(SRT)
    write_clip(folder / "silence.wav", sound=np.zeros(16_000))
    for _ in range(2):  # The first run's output is not taken for a table of the folder's clips.
        tiny.command("predict", model, folder, "--subtitles", folder, "--output", folder / "all.csv")
        assert tiny.read_csv(folder / "all.csv") == [{"file": f"{name}.wav"} | row for name in "ab" for row in found]
    assert "no speech in silence.wav" in said.text
    with pytest.raises(InputError, match="subtitles must be a folder"):
        detect.timeline(folder, folder / "a.srt")
    with pytest.raises(InputError, match=r"Pass \{'audio'"):
        detect(str(talk))


def test_a_folder_of_clips_with_a_table_of_any_format_is_no_timeline(talk, trained, tmp_path):
    (tmp_path / "talk.wav").write_bytes(talk.read_bytes())
    tiny.write_rows(tmp_path / "rows.ndjson", [{"text": "good", "audio": "talk.wav"}])
    tiny.command("predict", trained, tmp_path, "--output", output := tmp_path / "out" / "scored.csv")
    assert [(row["text"], row["audio"]) for row in tiny.read_csv(output)] == [("good", "talk.wav")]


def test_any_classifier_reads_a_clips_transcript(talk, media):
    classifier = AutoModelForSequenceClassification.from_config(tiny.text_config("bert"))
    detect = pipeline("multimodal-sentiment", model=classifier, tokenizer=tiny.tokenizer())
    detect.predictor.processor.media = {"streams": (), "transcriber": media.transcriber}
    answer = detect({"audio": str(talk)})
    assert answer.pop("transcript") == (text := detect.predictor.processor.read([{"audio": str(talk)}])[0]["text"])
    assert text and answer == detect({"text": text})

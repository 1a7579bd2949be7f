"""Tiny encoders with random weights, for tests that need no download."""

import string
from pathlib import Path

import torch
import transformers as hf

VISION_WIDTH = 16
SPEECH_WIDTH = 24
SMALL = {"hidden_size": VISION_WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PATCHES = {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
# What checkpoints with version 1 settings store, beside their models' names.
VERSION_1 = {"speech_layer": 3, "speech_rows_per_second": 5.0, "max_speech_rows": 100, "patch_grid": 2, "version": 1}


def save_tiny_encoders(folder, seed=0):
    """Save a DINOv2, a wav2vec2 and a Whisper, and return the `MediaSettings` arguments that name them."""
    folder = Path(folder)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return {
            "vision_backbone": save_vision(folder / "vision"),
            "speech_backbone": save_speech(folder / "speech"),
            "transcriber": save_whisper(folder / "whisper"),
        }


def save_vision(folder, kind="dinov2"):
    cropping = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}
    if kind == "dinov2":
        model, processor = hf.Dinov2Model(hf.Dinov2Config(**SMALL, **PATCHES)), hf.BitImageProcessorPil(**cropping)
    elif kind == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(**SMALL, **PATCHES))
        processor = hf.ViTImageProcessorPil(size=SQUARE)
    elif kind == "clip_vision":
        model = hf.CLIPVisionModel(hf.CLIPVisionConfig(**SMALL, **PATCHES))
        processor = hf.CLIPImageProcessorPil(**cropping)
    elif kind == "siglip":
        text = {**SMALL, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
        model = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config={**SMALL, **PATCHES}))
        processor = hf.SiglipImageProcessorPil(size=SQUARE)
    else:
        text = {**SMALL, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
        model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config={**SMALL, **PATCHES}))
        processor = hf.CLIPImageProcessorPil(**cropping)
    return _save(folder, model, processor)


def save_speech(folder):
    config = hf.Wav2Vec2Config(
        **{**SMALL, "hidden_size": SPEECH_WIDTH, "num_hidden_layers": 4},
        conv_dim=(8,) * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
    )
    return _save(folder, hf.Wav2Vec2ForCTC(config), hf.Wav2Vec2FeatureExtractor())


def save_whisper(folder, **options):
    """It babbles one-letter words at any sound."""
    words = [f"Ġ{letter}" for letter in string.ascii_lowercase]
    controls = ["endoftext", "startoftranscript", "en", "translate", "transcribe", "nospeech", "notimestamps"]
    controls = [f"<|{name}|>" for name in controls]
    vocab = {token: index for index, token in enumerate(words + controls)}
    end, start, english, translate, transcribe, _, no_times = (vocab[token] for token in controls)
    tokenizer = hf.WhisperTokenizer(vocab=vocab, merges=[], extra_special_tokens=controls[1:])
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.WhisperConfig(
        vocab_size=len(vocab),
        d_model=8,
        begin_suppress_tokens=None,
        **{"max_target_positions": 16} | halves | ids | options,
    )
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=no_times,
        alignment_heads=[[0, 0]],
        suppress_tokens=list(range(end, len(vocab))),
    )
    return _save(folder, model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer))


def _save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)

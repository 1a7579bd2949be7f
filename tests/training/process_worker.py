"""What each process of test_processes.py runs."""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file

from hf_camib import CamibTrainer
from hf_camib.media.encoders import SpeechEncoder
from tests import tiny

SPLITS_OF_A_BATCH = {
    "whole": {"per_device_train_batch_size": 4},
    "accumulated": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    "recomputed": {"per_device_train_batch_size": 4, "activation_checkpointing": True},
}
EVALUATION_ROWS = tiny.examples(11, seed=1)


def deterministic_model():
    """No dropout, no noise, and no intervention, which pairs rows within a device's batch."""
    rows = tiny.examples(8)
    return *tiny.model_and_processor(rows, variant="no_ib", num_interventions=0), rows


def main(folder, *train):
    seen, folder = {"extracted": 0, "written": []}, Path(folder)
    for name, settings in SPLITS_OF_A_BATCH.items():
        model, processor, rows = deterministic_model()
        plain_step = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "logging_steps": 1}
        arguments = tiny.training_arguments(folder / name, per_device_eval_batch_size=4, **plain_step, **settings)
        trainer = CamibTrainer(model, arguments, processing_class=processor, train_dataset=rows)
        trainer.train()
        seen[name] = trainer.state.log_history[0] | trainer.evaluate(EVALUATION_ROWS)
        save_file(model.state_dict(), folder / f"{name}-{arguments.process_index}.safetensors")

    def note_writing(event, details):
        is_writing = event == "open" and "w" in (details[1] or "") and str(details[0]).startswith(str(folder / "run"))
        if is_writing and "rng_state" not in str(details[0]):
            seen["written"].append(str(details[0]))

    def count_extraction(self, samples, encode=SpeechEncoder.__call__):
        seen["extracted"] += 1
        return encode(self, samples)

    sys.addaudithook(note_writing)
    SpeechEncoder.__call__ = count_extraction
    tiny.command("train", *train, "--output_dir", folder / "run")
    report = json.dumps(seen | {"world_size": arguments.world_size})
    (folder / f"rank-{arguments.process_index}.json").write_text(report)
    tiny.command("predict", folder / "run", train[1], "--output", folder / "shared.csv")


if __name__ == "__main__":
    main(*sys.argv[1:])

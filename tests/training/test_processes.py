"""Two real processes on loopback."""

import json
import os
import socket

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.training import process_worker
from tests.training.test_media_runs import clips, extractor_flags  # noqa: F401


@pytest.fixture(scope="module")
def launched(clips, quick, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    train = ["--dataset", clips / "clips.csv", *quick, *extractor_flags(folder / "extractors"), "--batch_size", "8"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"HF_ASSETS_CACHE": str(folder / "assets")}
    tiny.run_python(
        *("-m", "accelerate.commands.launch", *launch.split(), "-m", process_worker.__name__, folder, *train),
        env=environment,
    )
    return folder, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", process_worker.SPLITS_OF_A_BATCH)
def test_loss_and_gradients_match_one_large_batch_on_both_ranks(launched, name):
    folder, ranks = launched
    model, processor, rows = process_worker.deterministic_model()
    loss = model.train()(**processor(rows)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    weights = [load_file(folder / f"{name}-{rank}.safetensors") for rank in range(2)]
    torch.testing.assert_close(weights[0], weights[1], atol=0, rtol=0)
    torch.testing.assert_close(weights[0], dict(model.state_dict()), atol=1e-5, rtol=0)
    assert [rank["world_size"] for rank in ranks] == [2, 2]
    assert ranks[0][name]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_each_evaluation_row_counts_once(launched):
    folder, ranks = launched
    model, processor, _ = process_worker.deterministic_model()
    model.load_state_dict(load_file(folder / "whole-0.safetensors"))
    batch = processor(process_worker.EVALUATION_ROWS)
    output = model(**batch)
    for rank in ranks:
        assert rank["whole"]["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
        assert rank["whole"]["eval_accuracy"] == pytest.approx(
            (output.logits.argmax(1) == batch["labels"]).float().mean().item()
        )


def test_a_whole_run_shares_its_work_and_one_process_writes(launched, clips, tmp_path):  # noqa: F811
    folder, ranks = launched
    assert ranks[0]["written"] and not ranks[1]["written"]
    assert sum(rank["extracted"] for rank in ranks) == 40 and min(rank["extracted"] for rank in ranks) >= 18
    results = tiny.results_of(folder / "run")
    assert results["tfcd"]["validation"]["rows"] == results["data"]["rows"]["validation"]
    tiny.command("predict", folder / "run", clips / "clips.csv", "--output", tmp_path / "alone.csv")
    alone, shared = tiny.read_csv(tmp_path / "alone.csv"), tiny.read_csv(folder / "shared.csv")
    assert [row["id"] for row in shared] == [row["id"] for row in alone]
    assert [float(row["score"]) for row in shared] == pytest.approx([float(row["score"]) for row in alone], abs=1e-5)

"""That the benchmark still runs against the package. No time is checked."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stock_models
from helpers import tiny_config, write_pairs

import jaxdiff
from benchmarks import ablation, engines, gpu_check, ours, passes, peer, unmasking, wide
from benchmarks.run import Check
from benchmarks.workload import LM1B, SQUAD_CANVAS, Workload, squad_rows
from jaxdiff.configs import squad
from jaxdiff.training.run_settings import settle

WORK = Workload(False, "tiny", 1, *squad_rows(None))


def test_both_sides_sample_and_train_on_the_work_that_is_asked_for(monkeypatch):
    outputs = []

    def run_once(_, call, warm_up=None):
        outputs.append(call())
        return 1.0

    monkeypatch.setattr(Workload, "seconds", run_once)
    sources = WORK.typical_sources(2)
    assert len(sources[0]) < 171 < len(sources[1])
    ours.sampling(WORK, sources, [(0, 2)])
    peer.sampling(WORK, sources, [2])
    assert [len(output) for output in outputs] == [2, 2]
    outputs.clear()
    ours.left_to_right(WORK, sources, [4])
    peer.left_to_right(WORK, sources, [4])
    assert outputs[0] == [4, 4]  # The peer checks its own length.

    monkeypatch.undo()
    trained = ours.training(WORK, 2, {"train.length_buckets": 1})
    assert np.shape(trained["batches"]) == (1 + WORK.repeats, 2)
    assert trained["tokens_per_second"] > 0 < trained["utilisation"]
    assert peer.training(WORK, 2)["seconds"] > 0
    assert peer.like_for_like_training(WORK, trained["batches"], 2, rank=2)["seconds"] > 0
    assert squad.get_config().data.max_target_len == SQUAD_CANVAS


def test_both_sides_unmask():
    assert unmasking.ours(WORK).keys() == set(unmasking.CACHES)  # It checks its own passes.
    assert unmasking.peer(WORK)["seconds"] > 0
    assert unmasking.sizes(dataclasses.replace(WORK, gpu=True))["hidden_size"] == 4096


def test_look_up_drafts_a_dictated_text():
    # One pass finds the place, one takes two drafts after so short a match, and one the rest.
    assert ours.verified(WORK, [0, *range(10, 20), 2], [*range(12, 17)])["tokens_per_pass"] == 2


def test_every_engine_writes_the_same_text(tmp_path, monkeypatch):
    rules = {"forced_bos_token_id": 0, "min_length": 6, "max_length": 12}
    stock_models.save(tmp_path / "bart", "bart", **rules, no_repeat_ngram_size=3)
    (tmp_path / "sources.txt").write_text("\n".join(stock_models.SOURCES))
    monkeypatch.setattr(engines, "in_its_own_process", lambda call, *arguments: call(*arguments))
    flags = [f"--model={tmp_path}/bart", f"--data={tmp_path}/sources.txt", "--skip=0", "--rows=8"]
    results = engines.main([*flags, "--repeats=1", "--variants", "drafts=auto"])
    del results["CTranslate2 int8"], results[engines.ENCODER]
    assert len(results) == 5
    assert len({tuple(result.texts) for result in results.values()}) == 1


def test_a_part_of_the_gpu_check_is_rehearsed_and_one_that_overruns_is_stopped(tmp_path):
    assert gpu_check.outcome("kernels", tmp_path, rehearse=True) == "done"
    assert not gpu_check.run_within(
        [sys.executable, "-c", "import time; time.sleep(60)"], 0.2, os.environ
    )


def test_scripted_insertion_grows_texts_of_lm1bs_lengths():
    assert ours.insertion_sampling(WORK, full_width=True)["mean_length"] == pytest.approx(
        sum(LM1B) / len(LM1B), rel=0.1
    )


def test_the_table_of_passes_has_the_runs_own_score(tmp_path, capsys):
    config = tiny_config("two_step", write_pairs(tmp_path / "pairs.jsonl"), sample__steps=2)
    score = jaxdiff.fit(config, tmp_path / "run").results["rougeL"]
    flags = ["--batch_size=16", f"--output={tmp_path}"]
    passes.main(["--series", "tiny", str(tmp_path / "run"), "steps=1,2", *flags])
    assert re.search(rf"steps=2 \| 2.0 \| \d+ \| {score:.1f} \[", capsys.readouterr().out)
    assert ">tiny<" in (tmp_path / "seconds.svg").read_text()


def test_the_wide_benchmark_names_the_strongest_peer_and_puts_the_worst_ratio_first():
    rows = [
        wide.Row("won", {"jaxdiff": 1.0, "slow": 9.0, "fast": 2.0}),
        wide.Row("lost", {"jaxdiff": 4.0, "slow": 3.0, "fast": 5.0}),
    ]
    assert wide.table(rows).splitlines()[2:] == [
        "| lost | 4 | slow | 3 | 0.75× |  |",
        "| won | 1 | fast | 2 | 2.00× |  |",
    ]


def test_the_ablations_variants_all_differ(tmp_path):
    configs = {
        settle(ablation.CONFIG, tmp_path, ablation.BUDGET | changes)[0]
        for changes in ablation.VARIANTS.values()
    }
    assert len(configs) == len(ablation.VARIANTS)


def test_a_figure_that_is_not_a_number_misses_its_target():
    assert [Check("", value, least=2).met for value in (1, 2, float("nan"))] == [False, True, False]


def test_asking_for_a_gpu_that_is_not_there_gets_a_short_message():
    command = [sys.executable, "-m", "benchmarks.run", "--device=gpu", "--weights=tiny"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "needs an NVIDIA GPU" in done.stderr

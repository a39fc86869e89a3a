"""Makes runs.tar.xz: run it in an empty folder, with jaxdiff at commit 86e1cc9.

Each workdir stops at step 6. expected.json has its text, and the losses with which that release went on to step 8.
"""

import itertools
import json
import shutil
import tarfile
from pathlib import Path

import jaxdiff
from jaxdiff.config import from_words

RUNS = {
    "bart": ("two_step", {"data.tokenizer": "bpe"}),
    "bart-lora-ema": ("arm", {"model.pretrained": "bart-export", "train.lora_rank": 2, "train.ema_decay": 0.9}),
    "gpt2": ("mdm", {"model.network": "gpt2", "train.ema_decay": 0.9}),
    "rotary": ("dilm_m", {"model.network": "rotary", "train.optimizer": "muon", "data.eval": ""}),
}
COMMON = {
    **{"data.train": "pairs.jsonl", "data.eval": "pairs.jsonl", "data.tokenizer": "words"},
    **{"data.max_source_len": 12, "data.max_target_len": 8, "data.vocabulary_size": 280},
    **{"model.layers": 1, "model.width": 16, "model.heads": 2, "sample.steps": 6, "eval.replays": 0},
    **{"train.steps": 6, "train.batch_size": 8, "train.learning_rate": 0.03, "train.length_buckets": 1},
    **{"train.log_every": 1, "train.validation_examples": 0, "eval.max_examples": 4},
}
SOURCES = ["red", " blue 緑 ", "緑 red blue"]


def main():
    # White space at the ends, and characters that a cut splits, are read otherwise by later formats.
    rows = [row for size in (1, 2, 3) for row in itertools.permutations(["red", "blue", "緑", "黒い"], size)]
    pairs = [{"source": " ".join(row) + " ", "target": "  " + " ".join(row[::-1])} for row in rows]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    expected = {}
    for name, (method, changes) in RUNS.items():
        config, changes = from_words("", method)[0], COMMON | changes
        model = jaxdiff.fit(config, name, changes)
        model.export(f"{name}-export")
        jaxdiff.fit(config, shutil.copytree(name, f"longer/{name}"), changes | {"train.steps": 8})
        lines = Path("longer", name, "metrics.jsonl").read_text().splitlines()
        losses = [json.loads(line)["loss"] for line in lines]
        expected[name] = {"sources": SOURCES, "texts": model.generate(SOURCES), "losses": losses}
        shutil.rmtree(Path(name, "tensorboard"))
        Path(name, "report.html").unlink()
        for path in (Path(name, "config.json"), Path(name, "results.json")):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        for path in Path(name).rglob("commit_success.txt"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open("runs.tar.xz", "w:xz") as archive:
        for name in ["pairs.jsonl", "expected.json", *RUNS, *(f"{name}-export" for name in RUNS)]:
            archive.add(name)


if __name__ == "__main__":
    main()

"""Makes the archive that is named as its argument. Run it in an empty folder.

format_1.tar.xz was made with jaxdiff at commit 86e1cc9, and format_2.tar.xz at 2f1a2d2, for the
runs in the arguments that follow: bart bart-lora-ema. format_3.tar.xz is of 557d3fe, for gpt2,
format_4.tar.xz of a54eeba, for bart chat, format_5.tar.xz of 4bfea51, for drafts, and
format_6.tar.xz of cd69c6e, for edit.
expected.json has each workdir's text, and the losses with which that release went on for two more
steps.
"""

import itertools
import json
import shutil
import sys
import tarfile
from pathlib import Path

import jaxdiff
from jaxdiff.config import from_words

RUNS = {
    "bart": ("two_step", {"data.tokenizer": "bpe"}),
    "bart-lora-ema": (
        "arm",
        {"model.pretrained": "bart-export", "train.lora_rank": 2, "train.ema_decay": 0.9},
    ),
    "chat": (
        "arm",
        {"model.pretrained": "chat-base", "data.tokenizer": "", "data.max_source_len": 7}
        | {"model.layers": 0, "model.width": 0, "model.heads": 0, "train.lora_rank": 1}
        | {"data.vocabulary_size": 8192},
    ),
    "drafts": (
        "two_step",
        {"method.objective": "cross_entropy", "method.shifted": True, "method.draft_masks": 2}
        | {"sample.sampler": "jacobi", "sample.lookahead": 3, "sample.steps": 200},
    ),
    "edit": (
        "edit",
        {
            "sample.sampler": "confidence",
            "sample.greedy": True,
            "sample.threshold": 0.15,
            "model.network": "rotary",
        },
    ),
    "gpt2": ("mdm", {"model.network": "gpt2", "train.ema_decay": 0.9}),
    "rotary": ("dilm_m", {"model.network": "rotary", "train.optimizer": "muon", "data.eval": ""}),
}
COMMON = {
    **{"data.train": "pairs.jsonl", "data.eval": "pairs.jsonl", "data.tokenizer": "words"},
    **{"data.max_source_len": 12, "data.max_target_len": 8, "data.vocabulary_size": 280},
    **{
        "model.layers": 1,
        "model.width": 16,
        "model.heads": 2,
        "sample.steps": 6,
        "eval.replays": 0,
    },
    **{
        "train.steps": 40,
        "train.batch_size": 8,
        "train.learning_rate": 0.03,
        "train.length_buckets": 1,
    },
    **{"train.log_every": 1, "train.validation_examples": 0, "eval.max_examples": 4},
}
SOURCES = ["red", " blue 緑 ", "緑 red blue"]


def main():
    # White space at the ends, and characters that a cut splits, are read otherwise by later
    # formats.
    rows = [
        row
        for size in (1, 2, 3)
        for row in itertools.permutations(["red", "blue", "緑", "黒い"], size)
    ]
    pairs = [{"source": " ".join(row) + " ", "target": "  " + " ".join(row[::-1])} for row in rows]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    expected = {}
    archive_name, *names = sys.argv[1:]
    names = names or list(RUNS)
    if "chat" in names:  # It needs the folder tests on the path.
        import stock_models

        words = ["red", "blue", "緑", "黒い"]
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
        stock_models.save_language_model("chat-base", "llama", words, chat=True, **sizes)
    for name in names:
        method, changes = RUNS[name]
        config, changes = from_words("", method)[0], COMMON | changes
        model = jaxdiff.fit(config, name, changes)
        model.export(f"{name}-export")
        jaxdiff.fit(config, shutil.copytree(name, f"longer/{name}"), changes | {"train.steps": 42})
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
    with tarfile.open(archive_name, "w:xz") as archive:
        for name in ["pairs.jsonl", "expected.json", *names, *(f"{name}-export" for name in names)]:
            archive.add(name)


if __name__ == "__main__":
    main()

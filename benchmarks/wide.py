"""Times what users do on a CPU, each beside its strongest peer, and prints the worst ratio first.

Every engine has a process of its own, and is timed from text to text. Loading, the first answer and
the file are whole processes, run once before to fill the caches of files and compiled programs.
"""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from benchmarks.contenders import ENGINES
from benchmarks.run import Bench
from benchmarks.workload import Workload, in_its_own_process, squad_rows

PARTS = ("start", "generation", "scoring", "beams", "file", "training", "lora")
NEW_TOKENS = 32


class Case(NamedTuple):
    """A call of one of an engine's methods."""

    title: str
    method: str
    arguments: tuple[Any, ...]


class Row(NamedTuple):
    """The seconds that each engine took for the same work."""

    title: str
    seconds: dict[str, float]
    remark: str = ""

    @property
    def peer(self) -> str:
        return min(self.seconds.keys() - {"jaxdiff"}, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.peer] / self.seconds["jaxdiff"]


def passages(words: list[str], count: int, length: int, task: str = "") -> list[str]:
    """Returns `count` runs of `length` words, from all over the text."""
    starts = (number * (len(words) - length) // count for number in range(count))
    return [task + " ".join(words[start : start + length]) for start in starts]


def cases_of(part: str, words: list[str]) -> list[Case]:
    def writing(title: str, rows: int, length: int, *options: int) -> Case:
        return Case(title, "generate", (passages(words, rows, length, "Summarize: "), *options))

    return {
        "generation": [
            writing("A prompt of 1,500 words, to its first token", 1, 1500, 1),
            writing("A prompt of 20 words", 1, 20, NEW_TOKENS),
            writing("8 prompts of 20 words", 8, 20, NEW_TOKENS),
            writing("32 prompts of 20 words", 32, 20, NEW_TOKENS),
        ],
        "scoring": [Case("Scoring 12 texts of 100 words", "score", (passages(words, 12, 100),))],
        "beams": [writing("4 beams, 8 rows of 100 words", 8, 100, NEW_TOKENS, 4)],
    }[part]


def time_cases(work: Workload, name: str, folder: str, cases: list[Case]) -> list[tuple]:
    """Returns the seconds and the results of each case."""
    engine = ENGINES[name](folder)

    def measure(case: Case) -> tuple[float, list[Any]]:
        call = getattr(engine, case.method)
        results: list[Any] = []
        return work.seconds(lambda: results.append(call(*case.arguments))), results[-1]

    return list(map(measure, cases))


def calls(work: Workload, folder: Path, cases: list[Case]) -> Iterator[Row]:
    def agree(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, str):
            return ours.strip() == theirs.strip()
        return math.isclose(ours, theirs, rel_tol=1e-3)

    timed = {
        name: in_its_own_process(time_cases, work, name, str(folder), cases) for name in ENGINES
    }
    for number, case in enumerate(cases):
        row = Row(case.title, {name: each[number][0] for name, each in timed.items()})
        ours, theirs = (timed[name][number][1] for name in ("jaxdiff", "transformers"))
        same = sum(map(agree, ours, theirs))
        speed = row.seconds["transformers"] / row.seconds["jaxdiff"]
        yield row._replace(remark=f"{speed:.2f}× `transformers`, {same} of {len(ours)} the same")


def processes(work: Workload, title: str, folder: Path, prompts: list[str], is_file: bool) -> Row:
    """Times a new process of each engine on a file of these prompts."""
    path = folder.with_name("prompts.txt")
    path.write_text("".join(f"{prompt}\n" for prompt in prompts))
    commands = {
        name: ["benchmarks.contenders", name, str(folder), str(path), str(NEW_TOKENS)]
        for name in ENGINES
    }
    if is_file:
        flags = ["--greedy=true", f"--max_new_tokens={NEW_TOKENS}", "--batch_size=32"]
        commands["jaxdiff"] = [
            "jaxdiff.main",
            "--mode=generate",
            f"--model={folder}",
            f"--input={path}",
            "--output=-",
            *flags,
        ]

    def seconds(words: list[str]) -> float:
        command = [sys.executable, "-m", *words]
        return work.seconds(lambda: subprocess.run(command, check=True, capture_output=True))

    return Row(title, {name: seconds(words) for name, words in commands.items()})


def training(work: Workload, folder: Path, rank: int) -> Row:
    """A step of configs/squad.py on 16 rows, against PyTorch at its best microbatch size."""
    bench = Bench(work, [], [], folder)
    changes = {"model.dtype": "auto", "train.lora_rank": rank}
    ours = bench.measure("ours.training", 16, changes, kernels="auto")
    step = functools.partial(bench.measure, "peer.like_for_like_training", ours["batches"])
    types = (False, True) if bench.measure("ours.processor")["amx"] else (False,)
    peers = [step(microbatch=size, bfloat16=half, rank=rank) for size in (2, 4) for half in types]
    peer = min(peers, key=lambda result: result["seconds"])
    memory = f"{ours['peak_memory'] / 1e9:.1f} GB against {peer['peak_memory'] / 1e9:.1f}"
    title = "A training step" + " under LoRA" * bool(rank)
    return Row(title, {"jaxdiff": ours["seconds"], "PyTorch": peer["seconds"]}, memory)


def for_all_engines(name: str, folder: Path) -> None:
    """Links a model's files into `folder`, beside their conversion for CTranslate2."""
    import ctranslate2

    import jaxdiff

    folder.mkdir()
    for path in Path(str(jaxdiff.load(name).loaded.folder)).iterdir():
        (folder / path.name).symlink_to(path.resolve())
    ctranslate2.converters.TransformersConverter(str(folder)).convert(f"{folder}/ctranslate2")


def measure(part: str, args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    work = Workload(False, args.weights, args.repeats, *squad_rows(None))
    if part in ("training", "lora"):
        yield training(work, scratch, rank=16 * (part == "lora"))
        return
    words = (args.text.read_text() if args.text else " ".join(topics.values())).split()
    words = [word for word in words if word.strip(".,").isalpha()]
    folder = scratch / ("translator" if part == "beams" else "chat")
    if not folder.exists():
        in_its_own_process(
            for_all_engines, args.translator if part == "beams" else args.chat, folder
        )
    if part == "start":
        yield processes(work, "A new process loads the model", folder, [], False)
        yield processes(
            work, "A new process gives its first answer", folder, passages(words, 1, 20), False
        )
    elif part == "file":
        prompts = passages(words, 64, 20, "Summarize: ")
        yield processes(work, "A file of 64 rows through the command line", folder, prompts, True)
    else:
        yield from calls(work, folder, cases_of(part, words))


def table(rows: Sequence[Row]) -> str:
    lines = [
        "| Work | jaxdiff, s | Strongest peer | Its s | Our speed | |",
        "|---|---|---|---|---|---|",
    ]
    for row in sorted(rows, key=lambda row: row.ratio):
        cells = [
            row.title,
            f"{row.seconds['jaxdiff']:.3g}",
            row.peer,
            f"{row.seconds[row.peer]:.3g}",
        ]
        lines.append(f"| {' | '.join(cells)} | {row.ratio:.2f}× | {row.remark} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> list[Row]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    add("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder")
    add("--translator", default="google/flan-t5-small", help="an encoder-decoder, for the beams")
    add("--weights", choices=["pretrained", "random", "tiny"], default="pretrained", help="of BART")
    add("--text", type=Path, help="to draw prompts from (default: Python's reference manual)")
    add("--repeats", type=int, default=3, help="timed calls, of which the median counts")
    args = parser.parse_args(argv)
    if not set(args.parts) <= set(PARTS):
        parser.error(f"The parts are: {' '.join(PARTS)}.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process would compile its imports.
    rows = []
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts or PARTS:
            for row in measure(part, args, Path(scratch)):
                rows.append(row)
                print(f"{time.monotonic() - began:.0f} s:", json.dumps(row), file=sys.stderr)
    print(table(rows))
    return rows


if __name__ == "__main__":
    main()

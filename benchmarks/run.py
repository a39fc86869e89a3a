"""Measures jaxdiff against the papers' procedures in PyTorch, and checks the targets.

It exits with 1 if one is missed.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workload import (
    PAPER_CANVAS,
    PAPER_SOURCE,
    Workload,
    framed,
    in_its_own_process,
    random_rows,
    squad_rows,
)

SHIPPED = 0  # stands for the canvas of configs/squad.py
QUESTION = 16  # tokens, with the end token; three quarters of SQuAD's questions are no longer


class Check(NamedTuple):
    name: str
    value: float
    least: float = -np.inf
    most: float = np.inf

    @property
    def met(self) -> bool:
        return bool(self.least <= self.value <= self.most)

    def __str__(self) -> str:
        figure = f"{self.name}: {self.value:.3g}"
        if self.least > -np.inf:
            target = f"at least {self.least:g}"
        elif self.most < np.inf:
            target = f"at most {self.most:g}"
        else:
            return figure
        return f"{figure} ({target}: {'met' if self.met else 'MISSED'})"


class Bench:
    def __init__(self, work: Workload, steps: list[int], lengths: list[int], folder: Path) -> None:
        self.work = work
        self.steps = steps
        self.lengths = lengths
        self.folder = folder
        self.measured: list[dict[str, Any]] = []

    def measure(self, name: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Calls `name` in a process of its own, so that the two sides never share a device."""
        result = in_its_own_process(_call, name, self.work, *arguments, **options)
        figures = {key: value for key, value in result.items() if key != "batches"}
        self.measured.append({"name": name, **options, **figures})
        print(json.dumps(self.measured[-1]), file=sys.stderr, flush=True)
        return result

    def peers(self, name: str, *arguments: Any, **options: Any) -> list[dict[str, Any]]:
        return [
            self.measure(name, *arguments, **options, compiled=on)
            for on in (False, True)[: 1 + self.work.gpu]
        ]

    def with_and_without_kernels(self, name: str, *arguments: Any) -> list[dict[str, Any]]:
        return [
            self.measure(name, *arguments, kernels=kernels)
            for kernels in ("none", "all")[: 1 + self.work.gpu]
        ]

    def latency(self) -> Iterator[Check]:
        """The paper's Table 5, by steps, and its Figure 3, by length."""
        steps = self.steps
        lengths = self.lengths
        sources = self.work.typical_sources(16 if self.work.gpu else 4)
        cases = [(canvas, count) for canvas in (PAPER_CANVAS, SHIPPED) for count in steps]
        cases += [(length + 1, steps[1]) for length in lengths]  # A canvas also holds <s>.
        ours = self.measure("ours.sampling", sources, cases)["seconds"]
        peers = [result["seconds"] for result in self.peers("peer.sampling", sources, steps)]
        peer = {count: min(seconds[count] for seconds in peers) for count in steps}
        arm, generate = (
            self.measure(f"{side}.left_to_right", sources, lengths)["seconds"]
            for side in ("ours", "peer")
        )
        _table(
            "steps",
            steps,
            {"PyTorch": peer, "canvas 128": ours[PAPER_CANVAS], "shipped canvas": ours[SHIPPED]},
        )
        diffusion = {length: ours[length + 1][steps[1]] for length in lengths}
        _table(
            "tokens",
            lengths,
            {"generate": generate, "arm": arm, f"two_step, {steps[1]} steps": diffusion},
        )

        def line(seconds: dict[int, float]) -> np.ndarray:
            return np.polyfit(steps, [seconds[count] for count in steps], 1)

        for canvas, name, least in (
            (PAPER_CANVAS, "canvas 128", 1.4),
            (SHIPPED, "shipped canvas", 3.5),
        ):
            yield Check(
                f"Sampling speed-up, {name}, {steps[-1]} steps",
                peer[steps[-1]] / ours[canvas][steps[-1]],
                least,
            )
            yield Check(
                f"Sampling speed-up, {name}, each further step",
                line(peer)[0] / line(ours[canvas])[0],
                least,
            )
        yield Check(
            "arm's least speed-up over generate", min(generate[n] / arm[n] for n in lengths), 1
        )
        slope, start = line(ours[SHIPPED])
        for name, seconds in (("generate", generate), ("arm", arm)):
            yield Check(
                f"Steps that take as long as {name} for {QUESTION} tokens",
                (seconds[QUESTION] - start) / slope,
            )

    def training(self) -> Iterator[Check]:
        ours = self.measure("ours.training", 16, {})
        peer = min(self.peers("peer.training", 16), key=lambda result: result["seconds"])
        yield Check("Training speed-up at batch 16", peer["seconds"] / ours["seconds"], 4)
        yield Check(
            "Share of the peer's peak memory", ours["peak_memory"] / peer["peak_memory"], most=0.5
        )

    def insertion(self) -> Iterator[Check]:
        for name in ("training", "sampling"):
            full, used = (
                self.measure(f"ours.insertion_{name}", full_width=on)["seconds"]
                for on in (True, False)
            )
            yield Check(f"DILM-M {name}, speed-up over the full width", full / used, 1.5)

    def scaling(self) -> Iterator[Check]:
        few, many = (self.measure("ours.scaling", rows=rows) for rows in (1024, 10240))
        yield Check("Time for ten times the rows", many["seconds"] / few["seconds"], most=11)
        yield Check(
            "Device memory for ten times the rows",
            many["device_memory"] / few["device_memory"],
            most=1,
        )

    def kernels(self) -> Iterator[Check]:
        for name, result in self.measure("kernels.compare").items():
            yield Check(f"{name}, relative error", result["error"], most=0.03)
            yield Check(f"{name}, speed-up", result["plain_seconds"] / result["kernel_seconds"])

    def unmasking(self) -> Iterator[Check]:
        ours = self.measure("unmasking.ours")
        peer = self.measure("unmasking.peer")["seconds"]
        for cache, least in (("none", 1.2), ("prefix", -np.inf), ("dual", 4)):
            target = -np.inf if self.work.gpu else least
            yield Check(f"Unmasking speed-up, cache={cache}", peer / ours[cache], target)

    def h100_sampling(self) -> Iterator[Check]:
        full = framed(random_rows((PAPER_SOURCE,), 16))
        real = self.work.typical_sources(16)
        peer = min(result["seconds"][200] for result in self.peers("peer.sampling", full, [200]))
        generate = self.measure("peer.left_to_right", real, [QUESTION])["seconds"][QUESTION]

        def best(sources: list[list[int]], canvas: int, steps: int) -> float:
            runs = self.with_and_without_kernels("ours.sampling", sources, [(canvas, steps)])
            return min(run["seconds"][canvas][steps] for run in runs)

        long = best(full, PAPER_CANVAS, 200)
        short = best(real, SHIPPED, 8)
        yield Check("Milliseconds a sample at 200 steps", 1000 * long / 16, most=15)
        yield Check("Share of the faster peer's time", long / peer, most=2 / 3)
        yield Check("Speed-up of 8 steps over generate", generate / short, 10)

    def h100_verified(self) -> Iterator[Check]:
        """One row, of whose text look-up drafts two tokens in three."""
        words = list(range(10, 34))
        text = [word for start in (0, 15, 5, 20, 10) for word in words[start : start + 3]]
        [source] = framed([words])
        ours = self.measure("ours.verified", source, text)
        generate = self.measure("peer.left_to_right", [source], [QUESTION])["seconds"][QUESTION]
        yield Check("Tokens a pass", ours["tokens_per_pass"])
        yield Check("Speed-up of verified over generate", generate / ours["seconds"], 10)

    def h100_training(self) -> Iterator[Check]:
        changes = {"train.microbatch_size": 128}
        runs = self.with_and_without_kernels("ours.training", 512 if self.work.gpu else 4, changes)
        yield Check("BART's share of peak FLOPs", max(run["utilisation"] for run in runs), 0.4)

    def h100_long_text(self) -> Iterator[Check]:
        runs = self.with_and_without_kernels("ours.long_text_training")
        yield Check(
            "Tokens a second at length 1,024",
            max(run["tokens_per_second"] for run in runs),
            400_000,
        )

    def xsum_profile(self) -> Iterator[Check]:
        result = self.measure("ours.xsum_profile", str(self.folder / "xsum-trace"))
        print("\n| Operation | Milliseconds in a step |\n|---|---|")
        for name, seconds in result["operations"].items():
            print(f"| {name} | {1000 * seconds:.3g} |")
        yield Check("Seconds an XSum step", result["seconds"])
        yield Check("Its share of peak FLOPs", result["utilisation"])


CPU_PARTS = ["latency", "training", "insertion", "scaling", "unmasking"]
GPU_PARTS = [
    "kernels",
    "h100_sampling",
    "h100_verified",
    "h100_training",
    "h100_long_text",
    "xsum_profile",
    "unmasking",
]


def has_gpu() -> bool:
    """Asked of another process, since this one must not hold the device."""
    question = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    environment = os.environ | {"JAX_PLATFORMS": "cuda"}
    return not subprocess.run(question, capture_output=True, env=environment).returncode


def _call(name: str, *arguments: Any, **options: Any) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments, **options)


def _table(name: str, keys: list[int], rows: dict[str, dict[int, float]]) -> None:
    print(f"\n| Seconds a batch, by {name} | {' | '.join(map(str, keys))} |")
    print(f"|{'---|' * (len(keys) + 1)}")
    for label, seconds in rows.items():
        print(f"| {label} | {' | '.join(f'{seconds[key]:.3g}' for key in keys)} |")
    print()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add: Callable = parser.add_argument
    add(
        "--device",
        choices=["cpu", "gpu"],
        default="cpu",
        help="float32 on a CPU, bfloat16 on a GPU",
    )
    add(
        "--weights",
        choices=["pretrained", "random", "tiny"],
        default="pretrained",
        help="only the first downloads",
    )
    add(
        "--squad",
        metavar="FILE",
        help="SQuAD rows (default: random tokens in rows of SQuAD's lengths)",
    )
    add(
        "--only",
        nargs="+",
        choices=list(dict.fromkeys(CPU_PARTS + GPU_PARTS)),
        help="default: the parts with targets on this device",
    )
    add("--steps", nargs="+", type=int, help="default: 2 8 16 on a CPU, and the paper's on a GPU")
    add(
        "--lengths", nargs="+", type=int, default=[32, 64], help=f"of the output, beside {QUESTION}"
    )
    add("--repeats", type=int, default=3, help="timed calls, of which the median counts")
    add("--output", type=Path, default=Path("runs/benchmark.json"))
    args = parser.parse_args()
    gpu = args.device == "gpu"
    steps = sorted(set(args.steps or ([2, 8, 20, 100, 200, 400, 1000] if gpu else [2, 8, 16])))
    if len(steps) < 2 or args.repeats < 1 or (args.squad and args.weights == "tiny"):
        parser.error("Give at least two --steps and one repeat, and no --squad with tiny weights.")
    os.environ["JAX_PLATFORMS"] = "cuda" if gpu else "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if gpu and not has_gpu():
        parser.error("--device=gpu needs an NVIDIA GPU, and JAX for it: make install EXTRAS=cuda.")
    work = Workload(gpu, args.weights, args.repeats, *squad_rows(args.squad))
    bench = Bench(work, steps, sorted({QUESTION, *args.lengths}), args.output.parent)
    checks = []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for part in args.only or (GPU_PARTS if gpu else CPU_PARTS):
        for check in getattr(bench, part)():
            checks.append(check)
            print(check, flush=True)
        found = [{"name": check.name, "value": check.value, "met": check.met} for check in checks]
        report = {"arguments": sys.argv[1:], "checks": found, "measured": bench.measured}
        args.output.write_text(json.dumps(report, indent=2))
    return int(not all(check.met for check in checks))


if __name__ == "__main__":
    sys.exit(main())

"""Plans every shipped config for H100s, and checks what docs/scaling.md promises of them.

It prints that page's table. Each plan is a process of its own, and takes minutes. It needs the cuda
extra, and no GPU.
"""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.unmasking import LLADA_8B

MOST_XSUM_TEMPORARIES = 6e9


class Case(NamedTuple):
    config: str
    devices: int = 1
    fsdp: int = 1
    llada: bool = False  # whether it trains adapters on LLaDA-8B, and samples with a dual cache

    @property
    def name(self) -> str:
        return "LLaDA-8B" if self.llada else self.config

    def __str__(self) -> str:
        return f"{self.name}-{self.devices}" + (f"-fsdp{self.fsdp}" if self.fsdp > 1 else "")


_LLADA: dict[str, Any] = {
    "train.lora_rank": 16,
    "train.microbatch_size": 2,
    "train.rematerialize": True,
    "sample.block_size": 32,
    "sample.cache": "dual",
    "eval.batch_size": 8,
}
_METHODS = ["two_step", "dilm_s", "dilm_m", "ilm", "mdm", "arm"]
_OTHERS = [
    "squad",
    "msnews",
    "msqg",
    "custom",
    "custom_bart",
    "custom_gpt2",
    "infill",
    "star_easy",
    "star_medium",
]
CASES = [
    Case("xsum.py"),
    Case("xsum.py", 8),
    Case("xsum.py", 8, fsdp=8),
    Case("squad.py:small"),  # for sampler=jacobi
    Case("squad.py:arm,small"),  # for sampler=verified
    Case("custom.py:mdm", llada=True),
    Case("custom.py:mdm", 8, llada=True),
    *(Case(f"{name}.py:{method}") for name in ("lm1b", "owt", "star_hard") for method in _METHODS),
    *(Case(f"{name}.py") for name in (*_OTHERS, "quickstart", "ablation")),
]


def make_plan(case: Case, folder: Path) -> dict[str, Any]:
    workdir = folder / str(case).replace(":", "-")
    flags = [
        f"--config=configs/{case.config}",
        f"--devices={case.devices}",
        f"--config.mesh.fsdp={case.fsdp}",
    ]
    if case.llada:
        model = workdir.with_name(f"{workdir.name}-model")
        model.mkdir(parents=True, exist_ok=True)
        (model / "config.json").write_text(json.dumps(LLADA_8B))
        flags += [
            f"--config.{key}={x}" for key, x in (_LLADA | {"model.pretrained": model}).items()
        ]
    words = [
        sys.executable,
        "-m",
        "jaxdiff.main",
        "--mode=plan",
        "--accelerator=h100",
        f"--workdir={workdir}",
        *flags,
    ]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        return {"error": done.stderr[-500:]}
    return json.loads((workdir / "plan.json").read_text())


def faults(case: Case, plan: dict[str, Any]) -> list[str]:
    if "error" in plan:
        return [plan["error"]]
    train = plan["train"]
    sample = plan["sample"]
    rules = {
        "it does not fit": plan["fits"],
        "the step lacks a kernel": train["kernels"] == ["attention", "head"],
        "devices exchange data in a loop": not (
            train["collectives_in_loops"] or sample["collectives_in_loops"]
        ),
        "the sampler's loop stops for the host": not sample["host_stops_in_loops"],
        "a pass copies the KV cache": not sample["cache_copies_in_loops"],
        "the step has too many temporaries": case.config != "xsum.py"
        or train["temporary_bytes"] <= MOST_XSUM_TEMPORARIES,
    }
    return [fault for fault, holds in rules.items() if not holds]


def row(case: Case, plan: dict[str, Any]) -> str:
    train = plan["train"]
    sample = plan["sample"]
    sizes = (
        train["memory_bytes"],
        train["temporary_bytes"],
        train["collective_bytes"],
        sample["memory_bytes"],
    )
    devices = f"{case.devices}, FSDP" if case.fsdp > 1 else str(case.devices)
    seconds = train["least_seconds"], sample["least_seconds"]
    cells = [
        f"`{case.name}`",
        devices,
        *(f"{x / 1e9:.2f}" for x in sizes),
        *(f"{x:.2g}" for x in seconds),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument(
        "only", nargs="*", metavar="PREFIX", help="such as xsum or owt.py:mdm (default: all)"
    )
    parser.add_argument(
        "--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))), help="plans at a time"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/plans"), help="a folder")
    args = parser.parse_args()
    cases = [case for case in CASES if str(case).startswith(tuple(args.only or [""]))]
    if not cases:
        parser.error("No plan starts with that.")
    print(
        "| Config | H100s | Step, GB | Its temporaries | Exchanged "
        "| Sampler, GB | Step, s | Batch, s |"
    )
    print(f"|{'---|' * 8}", flush=True)
    found = []
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        plans = pool.map(lambda case: make_plan(case, args.output), cases)
        for case, plan in zip(cases, plans, strict=True):
            found += [f"{case}: {fault}" for fault in faults(case, plan)]
            print(
                f"| `{case.config}` | failed |" if "error" in plan else row(case, plan), flush=True
            )
    print("", *found or ["All hold."], sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())

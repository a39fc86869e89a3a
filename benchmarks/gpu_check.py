"""Everything that needs a GPU, in parts that each end within ten minutes and need no network.

A part that fails or runs out of time does not stop the others. The star graphs resume when run
again.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.run import GPU_PARTS, has_gpu

PARTS = [*GPU_PARTS, "stars_easy", "stars_medium", "stars_hard"]
SECONDS = 560
_SECONDS_TO_SAVE = 15


def command(part: str, output: Path, rehearse: bool) -> list[str]:
    if part.startswith("stars_"):
        words = ["benchmarks.stars", part.removeprefix("stars_"), *(["--tiny"] if rehearse else [])]
    else:
        sizes = (
            ["--weights=tiny", "--repeats=1"] if rehearse else ["--device=gpu", "--weights=random"]
        )
        words = ["benchmarks.run", "--only", part, *sizes]
    return [sys.executable, "-m", *words, f"--output={output}"]


def run_within(words: list[str], seconds: float, environment: dict[str, str]) -> bool:
    """Whether it ended in time. If not, it and its children are asked to stop, and then killed."""
    with subprocess.Popen(words, env=environment, start_new_session=True) as process:
        try:
            process.wait(seconds)
            return True
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(min(_SECONDS_TO_SAVE, seconds))
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def outcome(part: str, folder: Path, rehearse: bool) -> str:
    output = folder / f"{part}.json"
    output.unlink(missing_ok=True)
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu" if rehearse else "cuda",
        "HF_HUB_OFFLINE": "1",
    }
    if not run_within(command(part, output, rehearse), SECONDS, environment):
        return "OUT OF TIME"
    if not output.exists():
        return "FAILED"
    checks = json.loads(output.read_text()).get("checks", [])
    missed = [check["name"] for check in checks if not check["met"]]
    if rehearse:  # The targets for speed are an H100's.
        missed = [name for name in missed if "error" in name]
    return f"MISSED: {'; '.join(missed)}" if missed else "done"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="on the CPU at tiny sizes, where no time means anything",
    )
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="a folder")
    args = parser.parse_args()
    if not set(args.parts) <= set(PARTS):
        parser.error(f"The parts are: {' '.join(PARTS)}.")
    if not (args.rehearse or has_gpu()):
        parser.error(
            "This needs an NVIDIA GPU, and JAX for it. "
            "To try it on a CPU: make gpu-check REHEARSE=1."
        )
    folder = args.output / "rehearsal" if args.rehearse else args.output
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for part in args.parts or PARTS:
        print(f"\n## {part}", flush=True)
        began = time.monotonic()
        result = outcome(part, folder, args.rehearse)
        outcomes[part] = result, time.monotonic() - began
    print("\n| Part | Outcome | Seconds |\n|---|---|---|")
    for part, (result, seconds) in outcomes.items():
        print(f"| {part} | {result} | {seconds:.0f} |")
    print(f"\nThe figures are in {folder.resolve()}.")
    return int(any(result != "done" for result, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())

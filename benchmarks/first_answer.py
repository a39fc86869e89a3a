"""From the first import to a model's first answer, in a new process: against `transformers`.

Each runs once untimed, which fills the caches of files, bytecode and compiled programs.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence

SOURCE = (
    "The tower opened in 1889 as the entrance to the World's Fair, and was the tallest building in "
    "the world for forty-one years."
)
_TIMED = """
import json, sys, time
name, source = sys.argv[1:]
began = time.perf_counter()
{}
print(json.dumps([time.perf_counter() - began, text]))
"""
PROGRAMS = {
    "jaxdiff": """
import jaxdiff
text = jaxdiff.load(name).generate(source, beams=1, max_new_tokens=40)
""",
    "transformers": """
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSeq2SeqLM.from_pretrained(name)
ids = model.generate(**tokenizer(source, return_tensors="pt"), num_beams=1, max_new_tokens=40)
text = tokenizer.decode(ids[0], skip_special_tokens=True)
""",
}


def run(engine: str, model: str) -> tuple[float, str]:
    """The seconds, and the text."""
    command = [sys.executable, "-c", _TIMED.format(PROGRAMS[engine]), model, SOURCE]
    seconds, text = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return seconds, text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.first_answer", description=__doc__)
    parser.add_argument("--model", default="facebook/bart-base", help="an id, or a folder")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args(argv)
    rounds = [{name: run(name, args.model) for name in PROGRAMS} for _ in range(1 + args.repeats)]
    for name in PROGRAMS:
        first, *later = (each[name][0] for each in rounds)
        spread = f"{min(later):.1f} to {max(later):.1f}"
        print(f"{name}: {statistics.median(later):.1f} s ({spread}); the first, {first:.1f} s")
        print(f"  {rounds[-1][name][1]!r}")


if __name__ == "__main__":
    main()

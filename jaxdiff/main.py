"""The command line. It imports JAX only once the arguments make sense."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxdiff.allocator import reuse_freed_memory
from jaxdiff.errors import UserError, first_line, require

# For each mode, the flags that it needs and those that it also takes.
_FLAGS = {
    "train": (["config"], ["workdir"]),
    "generate": (["model", "output"], ["input", "num_samples", "seed", "batch_size"]),
    "infill": (["model", "input", "output"], ["tokens", "keywords", "seed", "batch_size"]),
    "eval": (["model"], ["input", "output", "seed", "batch_size"]),
}
_EPILOG = """\
other flags:
  --config.KEY=VALUE    change a config key, such as --config.train.steps=200
  --steps=N, ...        with a --model, any option of its sampler (the config's sample section)

examples:
  python -m jaxdiff.main --config=configs/quickstart.py
  python -m jaxdiff.main --config=configs/custom.py:small --config.data.train=pairs.csv
  python -m jaxdiff.main --mode=generate --model=runs/quickstart --input=dates.txt --output=out.jsonl
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxdiff.main",
        description="Train, score and run text diffusion models.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--mode", choices=_FLAGS, default="train", help="train (the default) also scores, and resumes when run again")
    add("--config", metavar="FILE[:WORDS]", help="a config file; the words are a method and small")
    add("--workdir", metavar="DIR", help="where the run is kept (default: runs/NAME)")
    add("--model", metavar="PATH", help="the workdir of a run")
    add("--input", metavar="FILE", help="the rows to generate for, to fill in or to score")
    add("--output", metavar="PATH", help="a JSON Lines file, or for eval a folder for the results")
    add("--num_samples", type=int, metavar="N", help="how many texts a model without a source writes")
    add("--tokens", type=int, metavar="N", help="infill: about how many tokens to add to each draft")
    add("--keywords", action="store_true", default=None, help="infill: a draft is keywords, not text with ___ for gaps")
    add("--seed", type=int, metavar="N", help="of the sampler (default: the run's)")
    add("--batch_size", type=int, metavar="N", help="rows generated at a time")
    return parser


def _other_flags(words: list[str]) -> dict[str, str]:
    """`--name=value`, `--name value`, or `--name` alone for true."""
    flags = {}
    while words:
        word = words.pop(0)
        require(word.startswith("--"), f"Unexpected argument {word!r}. Quote a value that holds spaces.")
        name, equals, value = word[2:].partition("=")
        flags[name] = value if equals else words.pop(0) if words and not words[0].startswith("--") else "true"
    return flags


def _run(argv: Sequence[str] | None) -> None:
    # The shell leaves a ~ after an equals sign alone.
    words = [word.replace("=~/", f"={Path.home()}/", 1) for word in (sys.argv[1:] if argv is None else argv)]
    args, rest = _parser().parse_known_args(words)
    others = _other_flags(rest)
    overrides = {name.removeprefix("config."): value for name, value in others.items() if name.startswith("config.")}
    options = {name: value for name, value in others.items() if not name.startswith("config.")}
    needed, optional = _FLAGS[args.mode]
    for name in needed:
        require(getattr(args, name), f"--mode={args.mode} needs --{name}. See --help.")
    given = [name for name, value in vars(args).items() if value is not None and name != "mode"]
    for name in given if "model" in needed else [*given, *options]:
        require(name in needed + optional, f"--{name} does not apply to --mode={args.mode}. See --help.")

    reuse_freed_memory()
    from jaxdiff import commands

    commands.run(args, overrides, options)


def main(argv: Sequence[str] | None = None) -> int:
    log = logging.getLogger("jaxdiff")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The examples may hold characters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(argv)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"Error: {first_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {interrupt}", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

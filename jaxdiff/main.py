"""The command line. It imports JAX only once the arguments make sense."""

import argparse
import errno
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdiff.errors import Stopped, UserError, first_line, printable, require, require_no_typo
from jaxdiff.utils.files import local_path
from jaxdiff.utils.limits import check_limit

# For each mode, the flags that it needs and those that it also takes.
_HOSTS = ["coordinator", "num_processes", "process_id"]
_SCORING = ["checkpoint", "seed", "batch_size", "drafter", *_HOSTS]
_SAMPLING = [*_SCORING, "max_memory"]
_LIVE = ["checkpoint", "drafter", "max_prompt_tokens", "max_output_tokens", "max_memory"]
_FLAGS = {
    "train": (["config"], ["workdir", *_HOSTS]),
    "generate": (["model", "output"], ["input", "num_samples", *_SAMPLING]),
    "infill": (["model", "input", "output"], ["tokens", "keywords", *_SAMPLING]),
    "eval": (["model"], ["input", "output", *_SAMPLING]),
    "score": (["model", "input"], ["output", "draws", *_SCORING]),
    "replay": (
        ["model"],
        ["input", "num_samples", "checkpoint", "drafter", "seed", "tokens", "keywords"],
    ),
    "serve": (
        ["model"],
        ["host", "port", "allow_origin", "batch_size", "max_queue", "cached_prompts", *_LIVE],
    ),
    "chat": (["model"], ["system", "seed", "tokens", *_LIVE]),
    "export": (["model", "output"], ["checkpoint", "push_to_hub"]),
    "compare": (["runs"], ["output"]),
    "config": (["config"], ["workdir"]),
    "profile": (["config"], ["workdir", "repeats"]),
    "plan": (["config"], ["workdir", "accelerator", "devices"]),
}
_EPILOG = """\
other flags:
  --config.KEY=VALUE    change a config key, such as --config.train.steps=200
  --steps=N, ...        with a --model, any option of its sampler (the config's sample section)
  --prefix=TEXT         generate, replay: what every text begins with
  --stop=TEXT           generate: before which a text ends
  --chat=false          generate, score: a stock chat model reads its source as plain text
  --chat_template_kwargs=JSON   variables of a chat template, as '{"enable_thinking": false}'
  --num_return_sequences=N   generate, infill: draw so many texts for each row

examples:
  python -m jaxdiff.main --config=configs/quickstart.py
  python -m jaxdiff.main --config=configs/custom.py:small --config.data.train=pairs.csv
  python -m jaxdiff.main --mode=generate --model=runs/quickstart --input=dates.txt \
--output=out.jsonl
  python -m jaxdiff.main --mode=serve --model=HuggingFaceTB/SmolLM2-135M-Instruct
  python -m jaxdiff.main --mode=plan --config=configs/xsum.py --accelerator=h100 --devices=8
"""


def whole_numbers(text: str) -> int | list[int]:
    """Returns one number, or a list. argparse gives this function's name in its message."""
    return [int(word) for word in text.split(",")] if "," in text else int(text)


# Each flag's placeholder and help. An N is a whole number.
_HELP = {
    "config": (
        "FILE[:WORDS]",
        "a config file; the words are a method and small. "
        "With --model, a file that registers its method, its network or a sampler",
    ),
    "workdir": ("DIR", "where the run is kept (default: runs/NAME)"),
    "model": ("PATH", "a workdir, an export, a stock model's folder or a Hub id"),
    "drafter": ("PATH", "a DFlash model that drafts for the --model"),
    "checkpoint": ("best|STEP", "which of a workdir's checkpoints (default: the newest)"),
    "input": ("FILE", "the rows to generate for, to fill in or to score; - is standard input"),
    "output": ("PATH", "a file, whose name gives its format, or -; for eval and export a folder"),
    "num_samples": ("N", "how many texts a model without a source writes"),
    "tokens": (
        "N[,N...]",
        "infill, replay, chat: tokens to add to each draft, or on a canvas to each gap",
    ),
    "keywords": (None, "infill, replay: a draft is keywords, not text with ___ for gaps"),
    "draws": ("N", "score: of noise, for a bound (default: 32)"),
    "seed": ("N", "of the sampler (default: the run's)"),
    "batch_size": ("N", "rows generated at a time"),
    "host": ("ADDRESS", "serve: any but 127.0.0.1 needs $JAXDIFF_API_KEY"),
    "port": ("N", "serve: 8000 by default; 0 takes a free one"),
    "allow_origin": (
        "URL",
        "serve: a site whose pages may call it, as http://localhost:3000; may be repeated",
    ),
    "max_prompt_tokens": ("N", "serve, chat: the longest prompt (default: 2048)"),
    "max_output_tokens": ("N", "serve, chat: the longest answer (default: 1024)"),
    "max_queue": ("N", "serve: requests that may wait (default: 64)"),
    "cached_prompts": ("N", "serve: finished requests whose cache is kept (default: 8)"),
    "max_memory": ("SIZE", "of the KV cache on each device, as 500MB or 8GB"),
    "system": ("TEXT", "chat: the system prompt"),
    "push_to_hub": ("USER/NAME", "export: also upload to this repository"),
    "runs": ("DIR", "compare: folders that hold results"),
    "repeats": ("N", "profile: how many steps and batches to time (default: 5)"),
    "accelerator": ("CARD", "plan: a100, h100 or h200 (default: h100)"),
    "devices": ("N", "plan: how many of them (default: 1)"),
    "coordinator": ("HOST:PORT", "several processes: the first one's address, or auto"),
    "num_processes": ("N", "several processes: how many"),
    "process_id": ("N", "several processes: which this is, from 0"),
}
_PARSING: dict[str, dict[str, Any]] = {
    "tokens": {"type": whole_numbers},
    "keywords": {"action": "store_const", "const": True},
    "allow_origin": {"action": "append"},
    "runs": {"nargs": "+"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxdiff.main",
        description="Train, score and run text diffusion models.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    of_modes = "train (the default) also scores, and resumes when run again"
    parser.add_argument("--mode", choices=_FLAGS, default="train", help=of_modes)
    for name, (placeholder, meaning) in _HELP.items():
        parsing = _PARSING.get(name, {"type": int if placeholder == "N" else str})
        parser.add_argument(f"--{name}", metavar=placeholder, help=meaning, **parsing)
    return parser


def _other_flags(words: list[str]) -> dict[str, str]:
    """Returns the values of `--name=value`, `--name value`, or `--name` alone for true."""
    flags = {}
    while words:
        word = words.pop(0)
        require(
            word.startswith("--"), f"Unexpected argument {word!r}. Quote a value that holds spaces."
        )
        name, equals, value = word[2:].partition("=")
        if equals:
            flags[name] = value
        elif words and not words[0].startswith("--"):
            flags[name] = words.pop(0)
        else:
            flags[name] = "true"
    return flags


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, str], dict[str, str]]:
    # The shell leaves a ~ after an equals sign alone.
    words = [
        word.replace("=~/", f"={Path.home()}/", 1)
        for word in (sys.argv[1:] if argv is None else argv)
    ]
    args, rest = _parser().parse_known_args(words)
    others = _other_flags(rest)
    options = {name: x for name, x in others.items() if not name.startswith("config.")}
    overrides = {k.removeprefix("config."): x for k, x in others.items() if k not in options}
    needed, optional = _FLAGS[args.mode]
    if "model" in needed:
        optional = [*optional, "config"]
    if "model" not in needed or not all(getattr(args, name) for name in needed):
        # Otherwise they may be the sampler's, which only the model knows.
        for name, value in options.items():
            require_no_typo(
                name, [flag for flag in vars(args) if flag != "mode" or value in _FLAGS]
            )
            require("." not in name, f"There is no flag --{name}. Did you mean --config.{name}?")
    for name in needed:
        require(getattr(args, name), f"--mode={args.mode} needs --{name}. See --help.")
    given = [name for name, value in vars(args).items() if value is not None and name != "mode"]
    if "model" in needed:
        checked = given
    elif "config" in needed:
        checked = [*given, *options]
    else:
        checked = [*given, *others]
    for name in checked:
        require(
            name in needed + optional, f"--{name} does not apply to --mode={args.mode}. See --help."
        )
    require(
        args.coordinator or not set(given) & set(_HOSTS),
        "--num_processes and --process_id need --coordinator.",
    )
    check_limit("--num_processes", args.num_processes or 0)
    for name in ("workdir", "input", "output"):
        local_path(getattr(args, name) or ".", f"--{name}")
    return args, overrides, options


def _run(args: argparse.Namespace, overrides: dict[str, str], options: dict[str, str]) -> None:
    if args.mode == "compare":
        from jaxdiff.report.comparison import compare
        from jaxdiff.storage.ownership import Owner

        output = Owner().file(Path(args.output or "comparison.html"))
        compare(args.runs, output)
        print(printable(f"Wrote {output}."))
        return
    from jaxdiff.cli import commands

    commands.run(args, overrides, options)


class _AsText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line. The status is 0, or 1 after an error, or 130 after an interrupt."""
    log = logging.getLogger("jaxdiff")
    handler = logging.StreamHandler()
    handler.setFormatter(_AsText())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
    # The examples may hold characters that the terminal lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = None
    try:
        args, *flags = _parse(argv)
        _run(args, *flags)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        print(*map(printable, _message(error).split("\n")), sep="\n", file=sys.stderr, flush=True)
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        if args and args.coordinator and "jax" in sys.modules and not isinstance(error, Stopped):
            # An ordinary exit would wait for the other processes, which are waiting for this one.
            os._exit(status)
        return status


def _message(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            "Error: The disk is full. "
            "Free some space, or point --workdir, --output or $JAXDIFF_CACHE at another."
        )
    if isinstance(error, UserError | OSError):
        return f"Error: {error if isinstance(error, UserError) else first_line(error)}"
    return "".join(traceback.format_exception(error))


if __name__ == "__main__":
    sys.exit(main())

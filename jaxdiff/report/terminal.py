"""Results and replays in the terminal."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from jaxdiff.errors import printable
from jaxdiff.report.diffs import diff_pieces

_EXAMPLES_SHOWN = 5
_REPLAY_SECONDS = 6.0
_SLOWEST_FRAME = 0.4
_COLUMNS_SHOWN = 240
_NO_LAYOUT = re.compile(r"[^\n\t]+")
_STYLES = {
    "old": "",
    "new": "bold green",
    "added": "bold green",
    "mask": "dim",
    "accepted": "cyan",
    "rejected": "red strike",
}
# A file has no colours.
_FORMS = {"mask": " _", "rejected": "[-{}-]", "added": "{{+{}+}}"}


def say(text: str) -> None:
    """Prints text that may be a user's, with its control characters escaped."""
    print(printable(text))


def show_settings(rows: Sequence[tuple[str, Any, str]]) -> None:
    """Prints each key with its value, and where that came from."""
    for key, value, origin in rows:
        say(f"{f'{key} = {value!r}':<56}  # {origin}")


def show_results(results: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> None:
    """Prints the first few examples, each score with its scorer, and any warnings."""
    for row in rows[:_EXAMPLES_SHOWN]:
        print()
        for name in ("source", "draft", "reference", "prediction"):
            if row.get(name) or name == "prediction":
                print(f"{name:>10}: {_shorten(row[name])}")
        if row.get("edits"):
            pieces = diff_pieces(row["source"], row["edits"])
            diff = "".join(_FORMS.get(kind, "{}").format(text) for text, kind in pieces)
            print(f"{'edits':>10}: {_shorten(diff)}")
    print(f"\n{results['examples']:,} examples, {printable(results['data'])}")
    for name, scorer in results["scorers"].items():
        if name in results:
            say(f"{name:>18}: {results[name]:6.2f}  ({scorer})")
        else:
            say(f"{name:>18}: {scorer}")
    print(f"{'tokens_per_pass':>18}: {results['tokens_per_pass']:6.2f}")
    if results["empty"]:
        print(f"{results['empty']:,} outputs are empty.")
    if results.get("trained_on"):
        print(f"{results['trained_on']:,} of these examples are in the training data too.")
    if results.get("diverged"):
        print(
            "The run diverged: its loss ended far above where it began. "
            "Try a lower train.learning_rate."
        )


def show_replay(
    source: str,
    draft: str | Sequence[str] | None,
    frames: Sequence[tuple[int, Sequence[tuple[str, str]]]],
) -> None:
    """Shows the frames: in a terminal as an animation, and in a file a line each."""
    console = Console()
    lines = [_frame_line(step, pieces) for step, pieces in frames]
    print(f"\n   source: {_shorten(source)}" if source else "")
    if draft:
        print(f"    draft: {_shorten(draft)}")
    if not console.is_terminal:
        print(*(line.plain for line in lines), sep="\n")
        return
    with Live(console=console, auto_refresh=False) as live:
        for line in lines:
            live.update(line, refresh=True)
            time.sleep(min(_SLOWEST_FRAME, _REPLAY_SECONDS / len(lines)))


def show_profile(results: Mapping[str, Any]) -> None:
    """Prints the figures of profile.json, for training and for sampling side by side."""
    print(f"\n{'':<26}{'training':>18}{'sampling':>18}")
    for name, value in results["training"].items():
        cells = [value, results["sampling"].get(name)]
        digits = 0 if name.endswith("bytes") else 3
        figures = "".join(f"{cell:>18,.{digits}f}" for cell in cells if cell is not None)
        print(f"{name:<26}{figures}")
    print(
        "Seconds are for one batch. "
        f"The peak is {results['peak_flops']:.3g} FLOP/s, {results['peak_flops_source']}."
    )


def show_plan(plan: Mapping[str, Any]) -> None:
    """Prints the figures of plan.json, whether the run fits, and what to change if not."""

    def gigabytes(count: int) -> str:
        return f"{count / 1e9:.2f} GB"

    formats: dict[str, Callable[[Any], str]] = {
        "rows": str,
        "memory_bytes": gigabytes,
        "temporary_bytes": gigabytes,
        "kernels": lambda names: ", ".join(names) or "none",
        "collective_bytes": gigabytes,
        "least_seconds": "{:.3g}".format,
    }
    print(f"\n{'On each device':<20}{'train':>18}{'sample':>18}")
    for name, show in formats.items():
        print(f"{name:<20}{show(plan['train'][name]):>18}{show(plan['sample'][name]):>18}")
    usable = gigabytes(plan["memory_limit_bytes"])
    where = f"{plan['devices']} x {plan['accelerator']}, with {usable} usable on each"
    print(f"\nThe run {'fits' if plan['fits'] else 'does not fit'} on {where}.")
    for key, value in plan["fits_with"].items():
        print(f"--config.{key}={value} fits.")
    for phase, key in (("train", "train.microbatch_size"), ("sample", "eval.batch_size")):
        if not plan[phase]["fits"] and key not in plan["fits_with"]:
            print(
                f"No {key} fits. Try shorter rows, a larger card, "
                "or in training train.rematerialize or mesh.fsdp."
            )


def styled(pieces: Sequence[tuple[str, str]]) -> Text:
    """Returns a live text's pieces, which keep their lines and tabs but steer nothing else."""
    forms = _FORMS | {"mask": "{}"}
    parts = [
        (
            forms.get(kind, "{}").format(_NO_LAYOUT.sub(lambda run: printable(run[0]), text)),
            _STYLES[kind],
        )
        for text, kind in pieces
    ]
    return Text.assemble(*parts)


def _frame_line(step: int, pieces: Sequence[tuple[str, str]]) -> Text:
    parts = [
        (_FORMS.get(kind, "{}").format(printable(text)), _STYLES[kind]) for text, kind in pieces
    ]
    return Text.assemble(f"step {step:>4}: ", *parts)


def _shorten(text: str | Sequence[str]) -> str:
    """Returns the text, or a list of keywords, cut to a few lines."""
    text = text if isinstance(text, str) else " ".join(text)
    shown = Text(printable(text[: 2 * _COLUMNS_SHOWN]))
    shown.truncate(_COLUMNS_SHOWN, overflow="ellipsis")
    return shown.plain

"""Compiles ahead the programs that a model's calls will need."""

import itertools
from collections.abc import Mapping
from typing import Any

from jaxdiff.inference.engine import Engine
from jaxdiff.sampling.confidence import UnmaskingOptions
from jaxdiff.sampling.drafts import is_verified
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.utils.progress import progress_bar


def warm_up(
    engine: Engine,
    rows: int,
    longest: int,
    streams: bool,
    options: Mapping[str, Any],
    sequences: int,
) -> None:
    """For each width of the sources, and each sampler that a number could turn on."""
    _, rows = engine.seed_and_batch_size(None, rows)
    generators = [
        engine.generator(None, None, changes, sequences) for changes in variants(engine, options)
    ]
    widths = generators[0].widths(longest) if engine.settings.data.source else [0]
    with progress_bar("Compiling", len(generators) * len(widths), leave=False) as bar:
        for generator, width in itertools.product(generators, widths):
            generator.compile(width, rows, streams and sequences == 1)
            bar.update()
    engine.warm_rows |= {rows}


def variants(engine: Engine, given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A temperature turns `greedy` off, and a number of steps `verified`, unless those are set."""
    options = engine.options(given)
    found = [dict(given)]
    if isinstance(options, TokenChoice) and not given.keys() & {"greedy", "beams"}:
        found.append({"temperature": options.temperature, **given})
    if isinstance(options, UnmaskingOptions) and is_verified(options) and "sampler" not in given:
        found += [
            {"sampler": "confidence", **each}
            for each in found
            if not each.keys() & {"window", "drafts"}
        ]
    return found

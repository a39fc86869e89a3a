"""Maximum lengths and a batch size that suit the training rows."""

import dataclasses
import itertools
import logging
import math
import statistics
from collections.abc import Collection
from typing import Any

import jax

from jaxdiff.data import corpus
from jaxdiff.data.encoding import Encoder, holding_most
from jaxdiff.networks import NetworkSpec
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage import workdir
from jaxdiff.storage.lengths import as_read
from jaxdiff.training import initialization, teacher
from jaxdiff.utils.integers import round_up

log = logging.getLogger(__name__)

_ROWS = 50_000
_CHARACTERS = 20_000_000
_HEADROOM = 1.25  # for the rows that the model meets later
_STEP = 8
_TOKENS_A_BATCH = 512


def fitted(settings: Settings, keys: Collection[str]) -> Settings:
    """Returns the settings with these `keys` taken from the rows.

    Lengths stand at their budgets, and are lowered to what the rows and the network need.
    """
    read = teacher.training_rows(settings) if settings.data.teacher else settings.data
    tokenizer = initialization.new_tokenizer(settings, read)
    shortest = dataclasses.replace(settings.data, max_source_len=3, max_target_len=3)
    spec = initialization.new_network_spec(
        dataclasses.replace(settings, data=shortest), tokenizer.vocabulary, warns=False
    )
    encoder = Encoder(settings.data, tokenizer, workdir.framing_of(spec, None, tokenizer))
    first = itertools.islice(corpus.training_examples(read), _ROWS)
    for rows in itertools.islice(corpus.sized_chunks(first, _CHARACTERS // 10), 10):
        encoder.pairs(rows)
    lengths: dict[str, Any] = {
        key: min(getattr(settings.data, key), _with_headroom(holding_most(encoder.lengths[key])))
        for key in keys
        if encoder.lengths.get(key)
    }
    data = dataclasses.replace(settings.data, **lengths)
    while settings.model.pretrained and (key := _too_long(settings, data, spec, lengths)):
        lengths[key] -= 1
        data = dataclasses.replace(data, **lengths)
    chosen = [f"data.{key}={length}" for key, length in lengths.items()]
    train = settings.train
    means = [statistics.mean(each.elements()) for each in encoder.lengths.values() if each]
    if "batch_size" in keys and means:
        train = dataclasses.replace(train, batch_size=_batch_size(max(means)))
        chosen.append(f"train.batch_size={train.batch_size}")
    if chosen:
        log.info("From the training rows: %s.", " and ".join(chosen))
    return dataclasses.replace(settings, data=data, train=train)


def _batch_size(length: float) -> int:
    """Returns how many such rows fill a batch: a power of two, raised to suit the devices."""
    rows = max(_TOKENS_A_BATCH / length, 1)
    return round_up(2 ** int(math.log2(rows)), jax.device_count())


def _with_headroom(length: int) -> int:
    return round_up(math.ceil(_HEADROOM * length), _STEP)


def _too_long(
    settings: Settings, data: DataSettings, spec: NetworkSpec, lengths: dict[str, int]
) -> str | None:
    """The longest of the `lengths` that take more positions than the network has."""
    data = as_read(settings.method, data)
    exceeded = [keys for keys, (used, limit) in spec.length_limits(data).items() if used > limit]
    if exceeded and settings.method.needs.edits:  # Its text is as long as either.
        exceeded = list(lengths)
    at_fault = [key for key in lengths if key in " ".join(exceeded) and lengths[key] > _STEP]
    return max(at_fault, key=lengths.__getitem__, default=None)

"""Tiny runs, and stand-ins for a network."""

import functools
import gc
import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdiff
from jaxdiff import config as configs
from jaxdiff import networks
from jaxdiff.config import resolution
from jaxdiff.data.encoding import pad_rows
from jaxdiff.methods import METHODS
from jaxdiff.sampling import driver
from jaxdiff.training import initialization
from jaxdiff.types import Batch, Head, Prompt
from jaxdiff.utils.randomness import row_keys

# Tracing makes many small objects, and each full collection walks all that PyTorch and transformers
# hold.
gc.set_threshold(100_000, 20, 100)

EXAMPLE = Path(__file__).parents[1] / "examples/mask_predict.py"
SAMPLER_EXAMPLE = EXAMPLE.with_name("margin.py")
# Those that train a model of their own. Some tests register others.
METHOD_NAMES = tuple(name for name in METHODS.built_in if name != "drafter")
WORDS = ["red", "green", "blue", "black"]
PAIRS = [
    (" ".join(row), " ".join(row[::-1]).upper())
    for n in (1, 2, 3)
    for row in itertools.permutations(WORDS, n)
]

# For the few tests that run for longer than they compile.
optimised_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})


def write_pairs(path, pairs=PAIRS):
    path.write_text(
        "".join(json.dumps({"source": source, "target": target}) + "\n" for source, target in pairs)
    )
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_run(folder, other):
    jax.tree.map(
        np.testing.assert_array_equal, jaxdiff.load(folder).params, jaxdiff.load(other).params
    )
    assert read_lines(folder / "metrics.jsonl") == read_lines(other / "metrics.jsonl")


def tiny_settings(method, data, **changes):
    return resolution.resolve(tiny_config(method, data, **changes), {})


def new_params(settings, spec):
    return initialization.new_params(spec, settings.model.pretrained, settings.seed)


def tiny_config(method, data, **changes):
    """In `changes`, two underscores stand for a dot."""
    config = configs.defaults(method)
    config.data.update(
        train=data, eval=data, tokenizer="words", max_source_len=32, max_target_len=8
    )
    config.model.update(layers=1, width=32, heads=2, dropout=0.0, attention_dropout=0.0)
    if method != "two_step":
        config.model.update(network="rotary", neighbour_embeddings=True, source_positions=True)
    config.train.update(
        steps=10,
        batch_size=16,
        microbatch_size=16,
        length_buckets=1,
        learning_rate=1e-2,
        log_every=1,
    )
    config.train.validation_examples = config.eval.replays = 0
    config.sample.steps = config.sample.steps and 24
    configs.override(config, {key.replace("__", "."): value for key, value in changes.items()})
    return config


def random_params(spec):
    """Unlike initial weights, none is zero, and nothing is compiled."""
    rng = np.random.default_rng(0)
    shapes = networks.param_shapes(spec)
    return {name: rng.normal(0, 0.3, x.shape).astype(np.float32) for name, x in shapes.items()}


def config_file(path, config):
    path.write_text(
        f"from jaxdiff.config import from_dict\n"
        f"get_config = lambda words: from_dict({config.to_dict()!r})"
    )
    return f"--config={path}"


def command(*arguments):
    return [sys.executable, "-m", "jaxdiff.main", *map(str, arguments)]


def keys_for(rows, seed=0):
    return row_keys(jax.random.key(seed), jnp.arange(rows))


def tokens_of(rows, width, pad=0):
    return jax.tree.map(jnp.asarray, pad_rows(rows, width, pad))


def rows_of(tokens):
    return [
        tuple(row[:length])
        for row, length in zip(tokens.ids.tolist(), tokens.length.tolist(), strict=True)
    ]


def batch_of(targets, width):
    return Batch(tokens_of([[]] * len(targets), 0), tokens_of(targets, width))


def empty_prompt(rows, room):
    nothing = batch_of([[]] * rows, room)
    return Prompt(
        *nothing[:2], jnp.zeros((rows, room + 1), bool).at[:, 0].set(True), jnp.zeros(rows)
    )


def to_the_end(sampler, keys):
    """As `driver.run`, with each row's passes."""
    loop = driver.advance(sampler, keys, driver.start(sampler, len(keys)))
    return driver.progress(sampler, loop)


def sample(method, task, net, rows=4, seed=0, prompt=None, jit=jax.jit, **options):
    def run(prompt, keys):
        return driver.run(method.sampler(task, net, prompt, method.options(**options)), keys)

    return jit(run)(prompt or empty_prompt(rows, task.room), keys_for(rows, seed))


@dataclass
class Stub:
    """A network from a function of (tokens, time), which gives the logits and then the scalar."""

    function: Any
    size: int

    def encode(self, source, dropout=None):
        return source.length

    def decode(self, memory, tokens, time=None, dropout=None):
        return self.function(tokens, time)

    def head(self):
        return Head(jnp.eye(self.size, self.size + 1), jnp.zeros(self.size))

    def scalar(self, hidden):
        return hidden[..., -1]

    def edits(self, hidden):
        return hidden[..., -3:] - jnp.array([3.0, 3.0, 0.0]), hidden, -hidden

    def start_cache(self, memory, length):
        return jnp.zeros((len(memory), length), jnp.int32)

    def extend(self, memory, cache, token, position):
        rows = jnp.arange(len(cache))
        cache = cache.at[rows, position].set(token)
        hidden = self.function(tokens_of([[]] * len(cache), 0)._replace(ids=cache), None)
        return hidden[rows, position], cache


def random_stub(size, seed=0):
    """Each position's output depends on its place and on every token up to it."""
    rng = np.random.default_rng(seed)
    by_token, by_place = (
        jnp.asarray(rng.normal(size=(size, size + 1))),
        jnp.asarray(rng.normal(size=(256, size + 1))),
    )

    def function(tokens, time):
        return 2 * jnp.sin(
            jnp.cumsum(by_token[tokens.ids], axis=1) + by_place[: tokens.ids.shape[1]]
        )

    return Stub(function, size)

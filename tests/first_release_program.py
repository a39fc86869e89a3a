"""Uses every mode, flag and name in docs/interface.md at commit 86e1cc9. Run it in an empty folder.

It passes with that commit too, and stands for users' programs: never change it to suit a release.
"""

import json
import logging
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxdiff
import jaxdiff.config
import jaxdiff.main
from jaxdiff import research
from jaxdiff.configs import quickstart

TINY = {
    **{"data.train": "pairs.jsonl", "data.eval": "pairs.jsonl", "data.tokenizer": "words"},
    **{"data.max_source_len": 8, "data.max_target_len": 8, "data.source": "{source}"},
    **{"model.layers": 1, "model.width": 8, "model.heads": 1, "sample.steps": 3},
    **{"train.steps": 2, "train.batch_size": 2, "train.validation_examples": 2},
    **{"eval.replays": 0, "eval.batch_size": 2},
}
TINY_FLAGS = [f"--config.{key}={value}" for key, value in TINY.items()]
CONFIG = "configs/quickstart.py:ilm"
WORDS = ["arm", "dilm_m", "dilm_s", "ilm", "mdm", "two_step"]


def run(*words, status=0):
    """As `python -m jaxdiff.main` does."""
    assert jaxdiff.main.main(list(words)) == status, words


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def command_line():
    run(f"--config={CONFIG}", "--workdir=run", *TINY_FLAGS)
    for name in ("config.json", "model.json", "tokenizer.json", "checkpoints/2", "tensorboard"):
        assert Path("run", name).exists(), name
    assert {"step", "learning_rate", "loss", "gradient_norm"} <= lines("run/metrics.jsonl")[
        0
    ].keys()
    assert lines("run/validation.jsonl")[0]["step"] == 2
    assert {"source", "reference", "prediction", "unfinished"} <= lines("run/predictions.jsonl")[
        0
    ].keys()

    Path("in.txt").write_text("a b\nb c\n")
    Path("drafts.jsonl").write_text('{"source": "a b", "draft": "B"}\n' * 2)
    model = ["--model=run", "--checkpoint=best", "--seed=1", "--batch_size=2", "--steps=3"]
    run(
        "--mode=generate",
        *model,
        "--input=in.txt",
        "--output=out.jsonl",
        "--config.model.kernels=none",
    )
    assert [row["source"] for row in lines("out.jsonl")] == ["a b", "b c"]
    run("--mode=generate", *model, "--num_samples=2", "--output=out.jsonl", status=1)
    run(
        "--mode=infill",
        *model,
        "--input=drafts.jsonl",
        "--output=out.jsonl",
        "--keywords",
        "--tokens=1",
    )
    assert {"source", "draft", "prediction", "unfinished"} <= lines("out.jsonl")[0].keys()
    changes = [
        "data.eval=pairs.jsonl",
        "data.test=",
        "data.source={source}",
        "data.target={target}",
    ]
    changes += ["sample.steps=3", "eval.max_examples=2"]
    run(
        "--mode=eval",
        *model,
        "--input=pairs.jsonl",
        "--output=scored",
        *(f"--config.{x}" for x in changes),
    )
    assert Path("scored/report.html").exists()
    run("--mode=export", "--model=run", "--output=exported")
    run("--mode=export", "--model=run", "--output=exported", "--push_to_hub=no-user", status=1)
    run("--mode=replay", "--model=exported", "--input=in.txt", "--seed=1")
    run("--mode=compare", "--runs", "run", "scored", "--output=all.html")
    run("--mode=profile", f"--config={CONFIG}", "--workdir=run", "--repeats=1", *TINY_FLAGS)
    assert Path("all.html").exists() and Path("run/profile/profile.json").exists()


def python_interface():
    config, small = jaxdiff.config.from_words("small", "ilm")
    assert (config.method.name, small) == ("ilm", True)
    assert jaxdiff.fit(config=CONFIG, workdir="run", overrides=TINY).results["scorers"]
    model = jaxdiff.fit(quickstart.get_config(words="ilm"), "run", TINY)
    assert isinstance(model, jaxdiff.Model) and model.results["intervals"]
    texts = model.generate(["a b", {"source": "b c"}], seed=1, batch_size=2, steps=3)
    assert jaxdiff.load(path="run", checkpoint=2).generate(texts=["a b", "b c"], seed=1) == texts
    filled = model.infill(["B ___", ["B"]], sources=["a b", "b c"], tokens=1, seed=1, batch_size=2)
    assert all("B" in text for text in filled)
    model.export("again", push_to_hub=None)
    assert jaxdiff.load("again").generate(["a b", "b c"], seed=1) == texts

    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    logging.getLogger("jaxdiff").addHandler(handler)
    model.generate(["a " * 20, "b " * 20])
    logging.getLogger("jaxdiff").removeHandler(handler)
    assert warnings
    try:
        model.generate(num_samples=1)
    except ValueError as error:
        assert isinstance(error, jaxdiff.UserError)
    else:
        sys.exit("A model with a source took num_samples.")


class ConstantNetwork:
    """A `research.Network` that always predicts token 5."""

    def encode(self, source, dropout=None):
        return source.length

    def decode(self, memory, tokens, time=None, dropout=None):
        return jnp.ones((*tokens.ids.shape, 1))

    def head(self):
        return research.Head(30 * jax.nn.one_hot(5, 10)[:, None], jnp.zeros(10))

    def scalar(self, hidden):
        return 3 * hidden[..., 0]

    def start_cache(self, memory, length):
        return jnp.zeros((len(memory), length))

    def extend(self, memory, cache, token, position):
        return jnp.ones((len(token), 1)), cache


def for_research():
    keys = research.row_keys(key=jax.random.key(0), rows=jnp.arange(2))
    clean = research.Tokens(ids=jnp.array([[5, 6, 7, 8], [9, 9, 0, 0]]), length=jnp.array([4, 2]))
    vocabulary = research.Vocabulary(size=10, pad=0, bos=1, eos=2, mask=3)
    task = research.Task(vocabulary=vocabulary, room=4, longest_target=4, mean_target=3.0)
    net: research.Network = ConstantNetwork()

    @jax.jit
    def noise():
        return (
            research.survivors(keys=keys, keep_probability=jnp.ones(2), width=4),
            research.replace_randomly(
                keys=keys, ids=clean.ids, probability=0.0, vocabulary=vocabulary
            ),
            research.poisson_deletion(keys=keys, clean=clean, total_noise=jnp.zeros(2), pad=0),
            research.binomial_deletion(keys, clean, keep_probability=jnp.zeros(2), pad=0),
        )

    kept, replaced, none, every = noise()
    assert kept.all() and (replaced == clean.ids).all() and isinstance(none, research.Deletion)
    assert (
        (none.remaining.ids == clean.ids).all() and not none.deleted.any() and not every.gap.any()
    )
    assert research.gap_counts(deletion=every)[:, 0].tolist() == [4, 2]

    def use(method):
        batch = research.Batch(source=clean, target=clean)
        loss = method.loss(task=task, net=net, batch=batch, keys=keys, progress=0.5)
        prompt = research.blank_prompt(task=task, source=clean)
        sampler = method.sampler(task=task, net=net, prompt=prompt, options=method.options(steps=2))
        output = research.run_sampler(sampler=sampler, keys=keys)
        return loss.total, loss.weight, output.tokens, output.unfinished

    for word in WORDS:
        method = research.METHODS[word](
            **({"objective": "cross_entropy"} if word == "two_step" else {})
        )
        total, weight, tokens, unfinished = jax.jit(use, static_argnums=0)(method)
        assert np.isfinite(total).all() and weight.shape == unfinished.shape == (2,)
        assert tokens.length.all() and (tokens.ids[:, 0] == 5).all(), word


if __name__ == "__main__":
    if os.listdir():
        sys.exit("Run this in an empty folder.")
    rows = [{"source": "a b", "target": "B A"}, {"source": "b c", "target": "C B"}]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command_line()
    python_interface()
    for_research()

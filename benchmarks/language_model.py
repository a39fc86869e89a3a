"""A stock chat model on the CPU: against `transformers`, and by blocks.

`parity` compares logits, greedy text and log-likelihoods with PyTorch's, and also takes a T5.
`blocks` times a pass of the block sampler early and late in a text.
"""

import argparse
import dataclasses
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = {"copy": 192, "summarise": 96, "open": 96}
_WORDS_OF_A_PASSAGE = range(60, 121)
_WORDS_TO_SUMMARISE = range(200, 241)


def prompts(squad: str, skip: int, rows: int) -> dict[str, list[str]]:
    """From passages spread over the file: to copy with a change, to summarise, to ask about."""
    from jaxdiff.data.examples import read_examples

    questions = dict(read_examples(squad, "{context}", "{question}"))

    def spread(words: range) -> list[str]:
        passages = [text for text in questions if len(text.split()) in words]
        return passages[:: len(passages) // (skip + rows)][skip : skip + rows]

    def repeat(passage: str) -> str:
        word = max(re.findall(r"\w+", passage), key=len)
        return f'Repeat this passage exactly, but change the word "{word}" to "thing".\n\n{passage}'

    return {
        "copy": list(map(repeat, spread(_WORDS_OF_A_PASSAGE))),
        "summarise": [f"Summarise this passage.\n\n{x}" for x in spread(_WORDS_TO_SUMMARISE)],
        "open": [f"{questions[x]} Explain in detail." for x in spread(_WORDS_OF_A_PASSAGE)],
    }


def parity(args: argparse.Namespace) -> None:
    import jax
    import numpy as np
    import torch
    import transformers

    import jaxdiff
    from jaxdiff.data.encoding import pad_rows
    from jaxdiff.ops.vocabulary_head import logits

    model = jaxdiff.load(args.model)
    has_encoder = model.loaded.metadata.network_spec.has_encoder
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    peer = auto.from_pretrained(model.loaded.folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(model.loaded.folder))
    tasks = prompts(args.squad, args.skip, 10)
    sources = tasks["copy"] + tasks["open"]
    texts = model.generate(sources, greedy=True, max_new_tokens=40, batch_size=10)
    scores = model.score(texts, sources, batch_size=10)

    @jax.jit
    def our_logits(params: Any, source: Any, target: Any) -> Any:
        net = model.loaded.model_spec.network(params)
        return logits(net.decode(net.encode(source), target), net.head())[0]

    same = 0
    logit_errors = []
    score_errors = []
    for source, text, score in zip(sources, texts, scores, strict=True):
        prompt = _prompt(tokenizer, source)
        written = peer.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)[0]
        new = written if has_encoder else written[len(prompt) :]
        same += text == tokenizer.decode(new, skip_special_tokens=True)
        # By tokenizer.json, from which `transformers` departs at white space before a digit.
        labels = [*model.tokenizer.encode([text])[0], tokenizer.eos_token_id]
        with torch.no_grad():
            if has_encoder:
                read = [*model.loaded.metadata.task.opening, *labels[:-1]]
                output = peer(torch.tensor([prompt]), decoder_input_ids=torch.tensor([read]))
            else:
                prompt, read = prompt[:-1], [prompt[-1], *labels[:-1]]
                output = peer(torch.tensor([prompt + read]))
        theirs = output.logits[0, -len(read) :]
        found = our_logits(model.params, pad_rows([prompt], 320, 0), pad_rows([read], 64, 0))
        logit_errors.append(np.abs(found[: len(read), : theirs.shape[1]] - theirs.numpy()).max())
        nll = torch.nn.functional.cross_entropy(theirs, torch.tensor(labels)).item()
        score_errors.append(abs(score.nll / score.tokens - nll))
    print(f"The same greedy text: {same} of {len(sources)}")
    print(f"The largest difference of a logit: {max(logit_errors):.1e}")
    print(f"The largest difference of a text's NLL a token: {max(score_errors):.1e}")


def blocks(args: argparse.Namespace) -> None:
    """A cache costs by its slots, so each text has one just long enough to reach its token."""
    import jax

    import jaxdiff

    model = jaxdiff.load(args.model)
    runs = {token: _passes_at(model, token) for token in (32, 512)}
    seconds: dict[int, list[float]] = {token: [] for token in runs}
    for _, (token, run) in itertools.product(range(1 + 3 * args.repeats), runs.items()):
        began = time.perf_counter()
        jax.block_until_ready(run())
        seconds[token].append((time.perf_counter() - began) / 32)
    early, late = (statistics.median(times[1:]) for times in seconds.values())
    print(f"A pass at token 32: {1000 * early:.1f} ms; at 512: {1000 * late:.1f} ms.")
    print(f"That is {late / early:.2f} times as long.")


def _passes_at(model: Any, token: int) -> Callable[[], Any]:
    """32 passes of the sampler in blocks of 4, each put back at this token."""
    import jax
    import jax.numpy as jnp

    from jaxdiff.methods.mdm import Mdm
    from jaxdiff.types import Task, Tokens
    from jaxdiff.utils.token_rows import blank_prompt

    vocabulary = model.tokenizer.vocabulary
    vocabulary = dataclasses.replace(vocabulary, mask=vocabulary.pad)
    task = Task(vocabulary, token + 3, token, token)
    method = Mdm(shifted=True, block_size=4)
    options = method.options(greedy=True)
    params = model.loaded.packed()

    @jax.jit
    def run(params: Any, block: Any) -> Any:
        prompt = blank_prompt(task, Tokens(jnp.zeros((1, 0), int), jnp.zeros(1, int)))
        sampler = method.sampler(task, model.loaded.sampling_spec.network(params), prompt, options)
        first = sampler.init()._replace(block=block)
        keys = jax.random.split(jax.random.key(0), 1)

        def step(index: Any, state: Any) -> Any:
            # The tokens differ from pass to pass, or the compiler would compute them once.
            canvas = first.canvas.at[:, token - 1].set(state.canvas[:, token:].min())
            return sampler.step(first._replace(canvas=canvas, caches=state.caches), index, keys)

        return jax.lax.fori_loop(0, 32, step, first).canvas

    return lambda: run(params, jnp.array([[token]]))


def _prompt(tokenizer: Any, source: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(source)
    message = {"role": "user", "content": source}
    return tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]


def main(argv: Sequence[str] | None = None) -> None:
    parts = {"parity": parity, "blocks": blocks}
    parser = argparse.ArgumentParser("python -m benchmarks.language_model", description=__doc__)
    add: Callable = parser.add_argument
    add("part", choices=parts)
    add("--model", default=MODEL)
    add("--squad", help="a file of its rows, for parity")
    add("--skip", type=int, default=4, help="the first passages, which are left for tuning")
    add("--repeats", type=int, default=1, help="of blocks; the median counts")
    args = parser.parse_args(argv)
    if args.part != "blocks" and not args.squad:
        parser.error(f"{args.part} needs --squad.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    parts[args.part](args)


if __name__ == "__main__":
    main()

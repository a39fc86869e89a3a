"""Times whole requests to a stock chat model, in jaxdiff and in llama.cpp's server.

Decoding is greedy, one request at a time, and neither keeps a prompt's cache. The engines take each
prompt in turn, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import functools
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdiff
from benchmarks.language_model import MODEL, NEW_TOKENS, prompts
from jaxdiff.distributed.sharding import cpu_cores

# Seven drafts after a match of three tokens. Its default, 48 after twelve, finds few here.
LOOK_UP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Written(NamedTuple):
    text: str
    tokens: int
    passes: int = 0


Engine = Callable[[str, int], Written]


def convert(checkout: Path, model: Path, kind: str, folder: Path) -> Path:
    """Returns the model as a GGUF file of this type, which llama.cpp's own script writes."""
    path = folder / f"{model.name}-{kind}.gguf"
    if not path.exists():
        command = [sys.executable, checkout / "convert_hf_to_gguf.py", model, "--outtype", kind]
        subprocess.run([*map(str, command), "--outfile", path], check=True, capture_output=True)
    return path


@contextlib.contextmanager
def server(checkout: Path, weights: Path, options: str) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    settings = f"--host 127.0.0.1 --port {port} -t {cpu_cores()} -c 2048 -np 1 --cache-ram 0"
    command = [
        f"{checkout}/build/bin/llama-server",
        "-m",
        str(weights),
        *f"{settings} {options}".split(),
    ]

    def write(source: str, limit: int) -> Written:
        body = {"messages": [{"role": "user", "content": source}], "max_tokens": limit}
        body |= {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "cache_prompt": False}
        with _LOOPBACK.open(f"{address}/v1/chat/completions", json.dumps(body).encode()) as reply:
            answer = json.load(reply)
        choice = answer["choices"][0]
        tokens = answer["usage"]["completion_tokens"] - (choice["finish_reason"] == "stop")
        return Written(choice["message"]["content"], tokens)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(address):
                if process.poll() is not None:
                    raise SystemExit(f"This ended early: {' '.join(command)}")
                time.sleep(0.2)
            yield write
        finally:
            process.terminate()


def _is_healthy(address: str) -> bool:
    with contextlib.suppress(OSError), _LOOPBACK.open(f"{address}/health"):
        return True
    return False


def ours(model: jaxdiff.Model, options: dict[str, Any], source: str, limit: int) -> Written:
    result: Any = model.generate(source, greedy=True, max_new_tokens=limit, **options)
    return Written(str(result), len(result.tokens), result.passes)


def bandwidth() -> float:
    """Bytes a second, at best, that all cores read in BLAS's product of a matrix and a vector."""
    matrix = np.ones((2**14, 2**13), np.float32)
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        matrix @ matrix[0]
        seconds.append(time.perf_counter() - began)
    return matrix.nbytes / min(seconds)


def race(
    engines: dict[str, Engine], sources: Sequence[str], limit: int, repeats: int
) -> dict[str, tuple[float, list[Written]]]:
    """Returns each engine's seconds for a written token, and its texts."""
    seconds = {name: np.zeros((repeats, len(sources))) for name in engines}
    written: dict[str, dict[int, Written]] = {name: {} for name in engines}
    for turn, row in np.ndindex(repeats, len(sources)):
        for name, engine in engines.items():
            began = time.perf_counter()
            written[name][row] = engine(sources[row], limit)
            seconds[name][turn, row] = time.perf_counter() - began
    tokens = {name: sum(each.tokens for each in written[name].values()) for name in engines}
    return {
        name: (seconds[name].mean(axis=0).sum() / tokens[name], list(written[name].values()))
        for name in engines
    }


def report(results: dict[str, tuple[float, list[Written]]], read_seconds: dict[str, float]) -> None:
    """`read_seconds` has the seconds in which memory could give an engine's weights once."""
    print("| Engine | ms a token | Tokens a pass | Share of the bandwidth | Same text |")
    print("|---|---|---|---|---|")
    expected = [each.text.strip() for each in next(iter(results.values()))[1]]
    for name, (seconds, written) in results.items():
        same = sum(each.text.strip() == text for each, text in zip(written, expected, strict=True))
        of_a_pass = " | "
        if name in read_seconds:
            tokens = sum(each.tokens for each in written) / sum(each.passes for each in written)
            of_a_pass = f"{tokens:.2f} | {read_seconds[name] / (seconds * tokens):.0%}"
        print(f"| {name} | {1000 * seconds:.1f} | {of_a_pass} | {same} of {len(written)} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.llama_cpp", description=__doc__)
    add: Callable = parser.add_argument
    add("--llama_cpp", type=Path, required=True, help="a checkout, with llama-server in build/bin")
    add("--squad", required=True, help="a file of its rows")
    add("--model", default=MODEL)
    add("--tasks", nargs="+", choices=NEW_TOKENS, default=list(NEW_TOKENS))
    add("--types", nargs="+", default=["f16", "q8_0"], help="of llama.cpp's weights")
    add("--gguf", type=Path, help="a folder in which to keep them")
    add("--skip", type=int, default=4, help="the first passages, which are left for tuning")
    add("--rows", type=int, default=4)
    add("--repeats", type=int, default=1)
    args = parser.parse_args(argv)
    os.environ["JAX_PLATFORMS"] = "cpu"
    logging.getLogger("jaxdiff").setLevel(logging.ERROR)
    tasks = {task: prompts(args.squad, args.skip, args.rows)[task] for task in args.tasks}

    engines: dict[str, Engine] = {}
    weight_bytes: dict[str, int] = {}
    for label, quantize in (("jaxdiff", "none"), ("jaxdiff int8", "int8")):
        model = jaxdiff.load(args.model)
        for name, sampler in ((f"{label}, a token a pass", "plain"), (label, "verified")):
            engines[name] = functools.partial(
                ours, model, {"quantize": quantize, "sampler": sampler}
            )
            for task, sources in tasks.items():  # The first pass compiles all of them.
                options: Any = {"quantize": quantize, "sampler": sampler, "greedy": True}
                for source in sources:
                    next(model.stream(source, max_new_tokens=NEW_TOKENS[task], **options))
            weight_bytes[name] = sum(
                x.nbytes for x in jax.tree.leaves(model.loaded.packed(quantize))
            )

    with contextlib.ExitStack() as stack:
        folder = args.gguf or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for kind in args.types:
            weights = convert(args.llama_cpp, Path(str(model.loaded.folder)), kind, folder)
            for name, flags in ((f"llama.cpp {kind}", ""), (f"llama.cpp {kind}, look-up", LOOK_UP)):
                engines[name] = stack.enter_context(server(args.llama_cpp, weights, flags))
                engines[name]("Hello.", 8)
        print("Timing.", flush=True)
        rate = bandwidth()
        print(f"Memory gives {rate / 1e9:.1f} GB/s.")
        for task, sources in tasks.items():
            results = race(engines, sources, NEW_TOKENS[task], args.repeats)
            print(f"\n{task}: {results['jaxdiff'][1][0].text!r}\n")
            report(results, {name: size / rate for name, size in weight_bytes.items()})


if __name__ == "__main__":
    main()

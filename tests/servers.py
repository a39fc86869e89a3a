"""Real servers on 127.0.0.1, with tiny models behind them."""

import contextlib
import dataclasses
import http.client
import json
import threading
import time
from dataclasses import dataclass

import jax
import numpy as np
import openai
from helpers import random_params, tiny_settings, write_pairs

import jaxdiff
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.serving.limits import Limits
from jaxdiff.serving.server import Server, bind
from jaxdiff.serving.service import Service
from jaxdiff.training.loop import prepare


@dataclass
class Running:
    url: str
    service: Service = None

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the request sent."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """Returns the status, and the JSON, the events or else the text."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text, kind = response.read().decode(), response.getheader("content-type", "")
        if kind.startswith("text/event-stream"):
            *events, last = text.removesuffix("\n\n").split("\n\n")
            assert last == "data: [DONE]"
            return response.status, [json.loads(x.removeprefix("data: ")) for x in events]
        return response.status, json.loads(text) if "json" in kind else text


@contextlib.contextmanager
def serving(model, origins=(), max_memory=0, **limits):
    loaded = (
        dataclasses.replace(model.loaded, max_memory=max_memory) if max_memory else model.loaded
    )
    with contextlib.closing(Service(loaded, Limits(**{"batch_size": 3} | limits))) as service:
        server = Server(service, ["tiny"], bind("127.0.0.1", 0), origins)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            until(lambda: server.ready.is_set() or not thread.is_alive(), seconds=600)
            assert server.ready.is_set()
            yield Running(server.url, service)
        finally:
            server.stop()
            thread.join()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def held_after(steps):
    """Lets the engine take so many steps, and then one for each `release` of the semaphore."""
    from jaxdiff.inference.runner import Runner

    allowed, step = threading.Semaphore(steps), Runner.step
    Runner.step = lambda *args, **named: allowed.acquire() and step(*args, **named)
    try:
        yield allowed
    finally:
        Runner.step = step
        allowed.release()


def untrained(folder, method, **changes):
    """Returns a model with random weights, which write a few words."""
    folder.mkdir(exist_ok=True)
    settings = tiny_settings(method, write_pairs(folder / "pairs.jsonl"), **changes)
    metadata, _ = prepare(settings, folder)
    params = random_params(metadata.network_spec)
    params |= {name: np.ones_like(x) for name, x in params.items() if name.endswith(".scale")}
    if "scalar_out.bias" in params:
        params["scalar_out.bias"][:] = 1
        params["scalar_out.kernel"][:] = 0
    [bias] = [x for x in params.values() if x.shape == (metadata.task.vocabulary.size,)]
    bias[[metadata.tokenizer.unknown, metadata.task.vocabulary.pad]] = -99
    bias[metadata.task.vocabulary.eos] -= 3
    return jaxdiff.Model(LoadedModel.of(metadata, jax.device_put(params)))

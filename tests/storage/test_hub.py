import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from local_hub import LocalHub

INDEX = "model.safetensors.index.json"
FILES = {"config.json": "{}", "model-1.safetensors": "one", "model-2.safetensors": "two"}
FILES[INDEX] = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
UNREAD = ("pytorch_model.bin", "model-3.safetensors", "adapter_config.json", "adapter_model.bin")
FETCH = """
import json
from jaxdiff.storage import hub
hub._PATIENCE_SECONDS = 2
folder = hub.fetch("someone/model", hub.{})
print(json.dumps({{path.name: path.read_text() for path in folder.iterdir() if path.is_file()}}))
"""


def run(hub, home, *words):
    return subprocess.run(
        [sys.executable, *words],
        env=hub.environment(home),
        capture_output=True,
        text=True,
        timeout=90,
    )


def fetched(hub, home, patterns="MODEL_FILES"):
    """The files, or else the error's message."""
    done = run(hub, home, "-c", FETCH.format(patterns))
    return done.stderr.splitlines()[-1] if done.returncode else json.loads(done.stdout)


def holding_a_model():
    hub = LocalHub("someone")
    hub.files["someone/model"] = {name: text.encode() for name, text in FILES.items()}
    hub.files["someone/model"] |= dict.fromkeys(UNREAD, b"stale")
    return hub


def test_a_fetched_model_opens_again_without_the_hub(tmp_path):
    with holding_a_model() as hub:
        assert fetched(hub, tmp_path) == FILES
    assert fetched(hub, tmp_path) == FILES


def test_a_mirror_may_name_a_commit_that_it_does_not_hold(tmp_path):
    with holding_a_model() as hub:
        hub.announced_commit = "a" * 40
        assert fetched(hub, tmp_path) == FILES


@pytest.mark.parametrize("refusal", [None, (429, "")])
def test_a_stalled_or_limiting_hub_does_not_hold_up_a_cached_model(tmp_path, refusal):
    with holding_a_model() as hub:
        fetched(hub, tmp_path)
        hub.refusals["/"] = refusal
        assert fetched(hub, tmp_path) == FILES


@pytest.mark.parametrize("filled_by_another_program", [False, True])
def test_half_a_snapshot_is_never_returned(tmp_path, filled_by_another_program):
    with holding_a_model() as hub:
        assert fetched(hub, tmp_path, "CONFIG_FILES") == {"config.json": "{}"}
        if filled_by_another_program:
            shutil.rmtree(tmp_path / "jaxdiff")
        else:
            hub.refusals["model-2"] = 403, ""
            assert "could not be fetched" in fetched(hub, tmp_path)
        hub.refusals["/api/"] = 429, ""
        assert "limiting requests (429)" in fetched(hub, tmp_path)


def test_a_gated_model_says_how_to_get_it(tmp_path):
    with holding_a_model() as hub:
        hub.refusals["/resolve/"] = 401, "GatedRepo"
        assert "is gated. Accept its terms at https://huggingface.co/someone/model" in fetched(
            hub, tmp_path
        )


def test_pickled_weights_are_fetched_where_there_are_no_others(tmp_path):
    with LocalHub("someone") as hub:
        hub.files["someone/model"] = {"config.json": b"{}", "pytorch_model.bin": b"only"}
        assert fetched(hub, tmp_path) == {"config.json": "{}", "pytorch_model.bin": "only"}


def test_an_index_cannot_fetch_from_outside_its_folder(tmp_path):
    with holding_a_model() as hub:
        hub.files["someone/model"][INDEX] = b'{"weight_map": {"a": "../model.safetensors"}}'
        assert "not the name of a file in its own folder" in fetched(hub, tmp_path)
    assert set(hub.downloaded) == {"config.json", INDEX}


@pytest.mark.parametrize(
    "vocabulary", [["spiece.model"], ["tokenizer.model"], ["vocab.json", "merges.txt"]]
)
def test_a_tokenizer_is_fetched_whole_and_serves_from_the_cache(tmp_path, vocabulary):
    names = ["config.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"]
    files = dict.fromkeys([*names, *vocabulary], "{}")
    with LocalHub("someone") as hub:
        hub.files["someone/model"] = dict.fromkeys([*files, "model.safetensors"], b"{}")
        assert fetched(hub, tmp_path, "TOKENIZER_FILES") == files
        shutil.rmtree(tmp_path / "jaxdiff")  # as if another program had filled the cache
        hub.refusals["/"] = 429, ""
        assert fetched(hub, tmp_path, "TOKENIZER_FILES") == files
        if len(vocabulary) > 1:
            next(tmp_path.rglob("merges.txt")).unlink()
            assert "the cache lacks some files" in fetched(hub, tmp_path, "TOKENIZER_FILES")


def test_an_adapter_is_fetched_with_its_base_and_opens_again_without_the_hub(tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": "someone/base", "revision": "v2"}
    adapter = {"adapter_config.json": json.dumps(config), "adapter_model.safetensors": "factors"}
    with holding_a_model() as hub:
        hub.files["someone/base"] = hub.files["someone/model"] | {"tokenizer.json": b"base's"}
        hub.files["someone/model"] = {name: text.encode() for name, text in adapter.items()}
        hub.refusals["base/revision/main"] = hub.refusals["base/resolve/main"] = 404, ""
        patterns = "MODEL_FILES + hub.TOKENIZER_FILES"
        expected = {"config.json": "{}", "tokenizer.json": "base's"}
        assert fetched(hub, tmp_path, patterns) == expected
        assert set(hub.downloaded) == {*adapter, *FILES, "tokenizer.json"}
        hub.refusals["/"] = 429, ""
        assert fetched(hub, tmp_path, patterns) == expected


def test_an_unsupported_model_is_refused_by_its_name_before_its_weights_are_fetched(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).to_str().encode()
    with holding_a_model() as hub:
        hub.files["someone/model"] |= {
            "config.json": b'{"model_type": "mamba"}',
            "tokenizer.json": tokenizer,
        }
        flags = [
            "--config.data.train=task:dates:validation",
            "--config.model.pretrained=someone/model",
        ]
        done = run(
            hub,
            tmp_path,
            "-m",
            "jaxdiff.main",
            "--config=configs/custom.py",
            f"--workdir={tmp_path}/run",
            *flags,
        )
    assert "Error: someone/model holds a model of type 'mamba'" in done.stderr
    assert set(hub.downloaded) == {"config.json"}

import json
import subprocess
import sys

from local_hub import LocalHub

FILES = {"config.json": "{}", "model-1.safetensors": "one", "model-2.safetensors": "two"}
FETCH = """
import json
from jaxdiff import hub
folder = hub.fetch("someone/model", hub.MODEL_FILES)
print(json.dumps({path.name: path.read_text() for path in folder.iterdir()}))
"""


def fetched(hub, home):
    return json.loads(subprocess.check_output([sys.executable, "-c", FETCH], env=hub.environment(home)))


def holding_a_model():
    hub = LocalHub("someone")
    hub.files["someone/model"] = {name: text.encode() for name, text in FILES.items()} | {"unwanted.bin": b""}
    return hub


def test_a_fetched_model_opens_again_without_the_hub(tmp_path):
    with holding_a_model() as hub:
        assert fetched(hub, tmp_path) == FILES
    assert fetched(hub, tmp_path) == FILES


def test_a_mirror_may_name_a_commit_that_it_does_not_hold(tmp_path):
    with holding_a_model() as hub:
        hub.announced_commit = "a" * 40
        assert fetched(hub, tmp_path) == FILES

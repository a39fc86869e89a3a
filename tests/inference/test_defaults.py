"""Defaults that follow a model's authors, and messages that name their cause."""

import json
import shutil
from pathlib import Path

import jax
import pytest
from helpers import Stub, rows_of, sample, tiny_config
from huggingface_hub.errors import IncompleteSnapshotError
from published_models import FOLDER, opened
from servers import untrained

import jaxdiff
from jaxdiff.config import resolution
from jaxdiff.data.conversations import assistant_turns
from jaxdiff.data.examples import read_examples
from jaxdiff.main import main
from jaxdiff.methods import METHODS
from jaxdiff.ops import cpu
from jaxdiff.sampling.driver import Progress
from jaxdiff.storage import hub
from jaxdiff.training.initialization import new_tokenizer
from jaxdiff.types import Task, Vocabulary

CASES = Path(__file__).parents[1] / "cases"
NO_THINKING = '{"enable_thinking": false}'


def copy_of(family, folder, **changes):
    shutil.copytree(FOLDER / family, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: x for k, x in config.items() if x is not None})
    )
    return folder


def test_template_variables_reach_the_command_line_and_training(tmp_path):
    (tmp_path / "in.txt").write_text("name a colour\n")
    flags = [f"--model={FOLDER}/llama-bytes", f"--input={tmp_path}/in.txt", "--max_new_tokens=11"]
    flags += [f"--output={tmp_path}/out.txt", f"--chat_template_kwargs={NO_THINKING}"]
    assert main(["--mode=generate", *flags]) == 0
    assert (tmp_path / "out.txt").read_text() == "blue\n"

    config = tiny_config("arm", str(CASES / "roles.jsonl"), data__tokenizer="")
    config.model.pretrained = str(FOLDER / "llama-bytes")
    config.data.chat_template_kwargs = NO_THINKING
    tokenizer = new_tokenizer(resolution.resolve(config, {}))
    assert tokenizer.conventions.template_variables == {"enable_thinking": False}


@pytest.mark.parametrize("family", ["a2d-qwen3", "dflash"])
def test_a_family_that_was_trained_without_thinking_does_not_think(family):
    assert opened(family).tokenizer.conventions.template_variables == {"enable_thinking": False}


def test_sdars_name_gives_the_block_size_that_its_config_lacks(tmp_path):
    folder = copy_of("sdar", tmp_path / "SDAR-8B-Chat-b32", block_size=None)
    assert jaxdiff.load(folder).settings.method.block_size == 32


def test_other_names_for_the_assistant_are_read_and_an_unknown_role_is_named(tmp_path):
    rows = read_examples(str(CASES / "roles.jsonl"), "{source}", "{target}")
    answers = [answer for row in rows for _, answer in assistant_turns(*row)]
    assert answers == ["Lima", "Lima", "Hello", "Lima"]
    with pytest.raises(jaxdiff.UserError, match="role is 'asistant'"):
        opened("llama-bytes").generate([{"role": "asistant", "content": "a"}])


def test_another_format_or_an_authors_option_is_named_with_what_to_use(tmp_path):
    (tmp_path / "m.gguf").touch()
    with pytest.raises(jaxdiff.UserError, match=r"GGUF.*quantize=int8"):
        jaxdiff.load(tmp_path / "m.gguf")
    folder = copy_of("llama-bytes", tmp_path / "q", quantization_config={"quant_method": "gptq"})
    with pytest.raises(jaxdiff.UserError, match=r"quantized by gptq.*quantize=int8"):
        jaxdiff.load(folder)
    with pytest.raises(jaxdiff.UserError, match="Did you mean max_new_tokens"):
        opened("llada").generate("a", gen_length=16)


def test_a_cached_model_opens_offline_though_its_listing_has_weights_of_two_formats(monkeypatch):
    def offline(*_, **__):
        raise IncompleteSnapshotError("It lacks pytorch_model.bin.", str(FOLDER / "llama-bytes"))

    monkeypatch.setattr("huggingface_hub.model_info", offline)
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert hub.fetch("some/model", hub.MODEL_FILES) == FOLDER / "llama-bytes"


def test_a_blank_in_the_vocabulary_does_not_make_mdm_merge_repeats():
    def repeats(blank):
        task = Task(Vocabulary(9, pad=0, bos=1, eos=2, mask=3, blank=blank), 6, 6, 6.0)
        always_five = Stub(lambda tokens, _: 99 * jax.nn.one_hot(0 * tokens.ids + 5, 10), 9)
        return rows_of(sample(METHODS["mdm"](), task, always_five, rows=1, steps=2).tokens)

    assert repeats(blank=8) == repeats(blank=None) == [(5,) * 7]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
        {
            "proc/self/cgroup": "0::/system.slice/a.service\n",
            "sys/fs/cgroup/system.slice/cpu.max": "300000 100000\n",
            "sys/fs/cgroup/system.slice/a.service/cpu.max": "max 100000\n",
        },
    ],
)
def test_a_quota_of_cores_is_found_under_either_version_of_cgroups(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu.cpu_quotas(tmp_path)) == [3]


@pytest.mark.skipif(not cpu.is_built(), reason="A loop reads the interrupt through the kernels.")
def test_ctrl_c_stops_the_compiled_loop(tmp_path, monkeypatch):
    model = untrained(tmp_path, "two_step")
    wait = jax.block_until_ready
    left_running = []

    def interrupted(result):
        if not isinstance(result, tuple) or not isinstance(result[-1], Progress):
            return wait(result)
        left_running.append(result[-1])
        raise KeyboardInterrupt

    monkeypatch.setattr(jax, "block_until_ready", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate("red", sampler="ddim", steps=100_000)
    assert not left_running[0].stopped.any()

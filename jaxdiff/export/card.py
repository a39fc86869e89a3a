"""The model card."""

import json
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from jaxdiff.config import flatten
from jaxdiff.export import hugging_face
from jaxdiff.storage import hub
from jaxdiff.storage.workdir import ModelMetadata

_NO_REMOTE_CODE = "In PyTorch, stock `generate` runs it:"
_PYTORCH = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForSeq2SeqLM.from_pretrained(path{trust})
ids = model.generate(**tokenizer(["a source"], padding=True, truncation=True, return_tensors="pt"))
tokenizer.batch_decode(ids, skip_special_tokens=True)"""
_CAUSAL_PYTORCH = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(path)
inputs = {inputs}
ids = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
tokenizer.batch_decode(ids, skip_special_tokens=True)"""
_CHAT_INPUTS = """\
tokenizer.apply_chat_template(
    [{"role": "user", "content": "a source"}], add_generation_prompt=True, return_tensors="pt"
)"""


def model_card(
    metadata: ModelMetadata,
    settings: Mapping[str, Any],
    step: int,
    results: Mapping[str, Any] | None,
) -> str:
    """Returns an export's README.md. It prints `settings`, which should hold no local paths."""
    run = metadata.settings
    header: dict[str, Any] = {"library_name": "jaxdiff", "tags": ["jaxdiff", run.method_name]}
    if hub.is_id(settings["model"]["pretrained"]):
        header["base_model"] = settings["model"]["pretrained"].partition("@")[0]
    call = 'generate(["a source"])' if run.data.source else "generate(num_samples=4)"
    header_lines = [f"{key}: {json.dumps(value)}" for key, value in header.items()]
    setting_lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in flatten(settings)
    ]
    parts = [
        "\n".join(["---", *header_lines, "---"]),
        f"# A jaxdiff `{run.method_name}` model",
        f"{run.method.title}. "
        f"It was trained for {step:,} steps of {run.train.batch_size} examples.",
        "## Use",
        "`path` is this folder, or its Hub id.",
        _code(f"import jaxdiff\n\njaxdiff.load(path).{call}", "python"),
        *(["A source follows this template:", _code(run.data.source)] if run.data.source else []),
        *_pytorch(metadata),
        "## Scores",
        *_scores(results),
        "## Settings",
        _code("\n".join(setting_lines)),
    ]
    return "\n\n".join(parts) + "\n"


def _pytorch(metadata: ModelMetadata) -> list[str]:
    has_source = bool(metadata.settings.data.source)
    if hugging_face.is_causal_lm(metadata):
        text = "a source" if has_source else ""
        inputs = f'tokenizer(["{text}"], padding=True, truncation=True, return_tensors="pt")'
        inputs = _CHAT_INPUTS if hugging_face.uses_chat(metadata) else inputs
        parts = [_NO_REMOTE_CODE, _code(_CAUSAL_PYTORCH.format(inputs=inputs), "python")]
    elif not (hugging_face.can_run(metadata) and has_source):
        return []
    elif hugging_face.is_left_to_right(metadata):
        parts = [_NO_REMOTE_CODE, _code(_PYTORCH.format(trust=""), "python")]
    else:
        remark = (
            "This is a diffusion model. In PyTorch, `trust_remote_code=True` loads "
            f"its sampler from `{hugging_face.SAMPLER}`; without that, `generate` stops with an "
            "error about `decoder_start_token_id`."
        )
        if not metadata.network_spec.causal:
            remark += " Its bidirectional decoder needs `transformers` 5.2 or later."
        parts = [
            textwrap.fill(remark, 120),
            _code(_PYTORCH.format(trust=", trust_remote_code=True"), "python"),
        ]
    window = (
        "Training cut each source to the `data.window` below. "
        "jaxdiff does so too; in PyTorch, cut it yourself."
    )
    return [*parts, window] if metadata.settings.data.window.words else parts


def _scores(results: Mapping[str, Any] | None) -> list[str]:
    if not results:
        return ["These weights have not been scored."]
    lines = [
        f"data: {results['data']}",
        f"examples: {results['examples']}",
        *([f"of those, trained on: {results['trained_on']}"] if results.get("trained_on") else []),
        f"sampler: {results['sample']}",
        "",
    ]
    for name, scorer in results["scorers"].items():
        interval = results.get("intervals", {}).get(name)
        value = f"{results[name]:6.2f}" if name in results else ""
        if interval:
            value += " [{:.2f}, {:.2f}]".format(*interval)
        lines.append(f"{name:<19}{value:<25}{scorer}")
    return ["Brackets hold 95% bootstrap intervals over the examples.", _code("\n".join(lines))]


def _code(text: str, language: str = "text") -> str:
    """Returns the text as a block of code, whose fence is longer than any in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

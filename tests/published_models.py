"""The tiny checkpoints in the published formats, and what their authors' code gives for them."""

import functools
import json
from pathlib import Path

import jaxdiff

FOLDER = Path(__file__).with_name("checkpoints")
FAMILIES = ["llada", "dream", "a2d-qwen3", "sdar", "mdlm", "bd3lm"]


@functools.cache
def opened(family):
    if family == "dflash":
        return jaxdiff.load(FOLDER / "dflash/target", drafter=FOLDER / "dflash")
    return jaxdiff.load(FOLDER / family)


def expected(family):
    return json.loads((FOLDER / family / "expected.json").read_text())


def options_for(sample):
    """The authors' settings as our options, by the table in docs/published.md."""
    settings = sample["settings"]
    options = {"max_new_tokens": settings.get("gen_length") or settings["max_new_tokens"]}
    if sample["sampler"] == "diffusion_generate":
        orders = {"maskgit_plus": "confidence", "topk_margin": "margin", "entropy": "entropy"}
        return options | {"steps": settings["steps"], "order": orders[settings["alg"]]}
    size = settings.get("block_length") or settings["block_size"]
    options["block_size"] = size
    if sample["sampler"] == "block_diffusion_generate":
        is_sequential = settings["remasking_strategy"] == "sequential"
        return options | {
            "max_new_tokens": len(sample["output_ids"]) - len(sample["prompt_ids"]),
            "steps": settings["denoising_steps"],
            "order": "left_to_right" if is_sequential else "confidence",
            "threshold": settings.get("confidence_threshold", 1.0),
            "greedy": True,
        }
    blocks = -(-options["max_new_tokens"] // size)
    options["steps"] = -(-settings["steps"] // blocks)
    if sample["sampler"] == "BD3LMSampler":
        options["attention"] = "block_causal"
    return options | {"guidance": settings.get("cfg_scale", 0.0)}

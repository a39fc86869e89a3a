"""From what an older format stored to today's. No other code knows that there were older ones."""

from collections.abc import Mapping
from typing import Any

from jaxdiff.errors import require

FORMAT_VERSION = 7
# Keys of model.json that later formats added, with what held before them.
_BEFORE: dict[str, Any] = {
    "strips_text": True,
    "strips_source": False,
    "cuts": (),
    "conventions": None,
    "stock": None,
    "legacy_text": True,
    "edit_table": (),
}


def migrate(model: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[dict, dict]:
    """Returns a stored model.json and config as today's format has them, or refuses a newer one.

    A config key or a network's field that came later, such as version 6's `markov_head`, needs
    nothing here: its default keeps the old behaviour.
    """
    version = model["format_version"]
    require(
        version <= FORMAT_VERSION,
        f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade jaxdiff.",
    )
    sample = dict(settings["sample"])
    if sample.get("sampler", "plain") == "plain" and settings["method"]["name"] in (
        "arm",
        "drafter",
    ):
        sample["sampler"] = "beam" if sample.get("beams", 1) > 1 else "plain"
    if settings["method"]["name"] == "edit":  # A run that starts from it must take its size too.
        settings = {**settings, "method": {"table_size": 0, **settings["method"]}}
    model = _BEFORE | dict(model)
    if isinstance(flag := _network(model).get("edit_head"), bool):  # It had open tokens alone.
        model["network"] = _network(model) | {"edit_head": int(flag)}
    if version < 7:
        model["text_rules"] = _text_rules(model["strips_text"], model["legacy_text"])
    if version < 5 and model["conventions"]:
        model["conventions"] = _with_fixed_prompt(**model["conventions"])
    return model, {**settings, "sample": sample}


def _network(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored spec, or nothing if it is malformed, which its reader will say."""
    return model["network"] if isinstance(model.get("network"), dict) else {}


def _text_rules(strips: bool, began_before_version_5: bool) -> dict[str, bool]:
    """Such a run read a conversation as one text, and a special token's spelling as text."""
    is_recent = not began_before_version_5
    return {"strips": strips, "reads_special": is_recent, "splits_turns": is_recent}


def _with_fixed_prompt(bos: str, eos: str, chat: Mapping[str, Any] | None) -> dict[str, Any]:
    """Version 4 named two tokens, and rendered a chat template once, around one message."""
    named = {name: token for name, token in (("bos_token", bos), ("eos_token", eos)) if token}
    if not chat:
        return {"named_tokens": named}
    prompt = chat["before"], chat["after"], chat["trims"]
    return {"named_tokens": named, "chat_template": chat["template"], "fixed_prompt": prompt}


def averages_all_weights(format_version: int) -> bool:
    """Returns whether a checkpoint's "ema" has the names and shapes of its "params".

    Since version 3 it holds only the trained weights, and for an adapter its product AB.
    """
    return format_version < 3


def are_of_these_weights(results: Mapping[str, Any], step: int, fingerprint: str) -> bool:
    """Returns whether stored scores are of these weights. Version 1 named only the step."""
    return results.get("step") == step and results.get("weights", fingerprint) == fingerprint

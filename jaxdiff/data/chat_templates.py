"""Renders a model's chat template, with the code that `transformers` uses."""

import contextlib
import datetime
import functools
import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdiff.data.conventions import Conventions
from jaxdiff.data.conversations import Message
from jaxdiff.errors import UserError, first_line, require

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SET_BY_RENDER = {
    *("messages", "conversations", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}
_TRIAL_SECONDS = 2  # of the processor's time
_TRIAL_BYTES = 512 << 20
# Ordinary errors pass, since the real rendering reports them.
_TRIAL = f"""
import json, resource, sys, time, jinja2.sandbox
resource.setrlimit(resource.RLIMIT_CPU, ({_TRIAL_SECONDS}, {_TRIAL_SECONDS}))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, ({_TRIAL_BYTES}, {_TRIAL_BYTES}))
template, variables = json.load(sys.stdin)
jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
jinja.filters["tojson"] = json.dumps
for roles in (["user"], ["system", "user", "assistant", "user"]):
    messages = [dict(role=role, content="a") for role in roles]
    try:
        text = jinja.from_string(template).render(
            messages=messages, add_generation_prompt=True, strftime_now=time.strftime, **variables
        )
    except MemoryError:
        raise
    except Exception:
        text = ""
    assert len(text) <= 1_000_000
"""


def render(
    conventions: Conventions,
    messages: Sequence[Message],
    date: str = "",
    asks: bool = True,
    variables: Mapping[str, Any] = {},
) -> str:
    """Returns the text of a chat, up to where the assistant's answer begins.

    Unless it `asks` for an answer, the text ends within its last message. A template that writes
    the day's date gets `date`, in ISO form, or else today's. The `variables` are the template's
    own, such as `enable_thinking`.
    """
    from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

    refuse_runaway(conventions)
    template = conventions.chat_template
    if date:
        day = datetime.date.fromisoformat(date)
        template = _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), template)
    try:
        texts, _ = render_jinja_template(
            [list(messages)],
            chat_template=template,
            add_generation_prompt=asks,
            continue_final_message=not asks,
            **{**conventions.template_variables, **variables, **conventions.named_tokens},
        )
    except Exception as error:  # A template may raise anything.
        raise UserError(f"The model's chat template fails: {first_line(error)}") from error
    return texts[0]


def checked_variables(given: Any, name: str = "chat_template_kwargs") -> dict[str, Any]:
    """Returns a mapping, or its JSON from a flag, as variables for `render`."""
    if isinstance(given, str):
        with contextlib.suppress(ValueError, RecursionError):
            given = json.loads(given or "{}")
    require(
        isinstance(given, Mapping) and all(isinstance(key, str) for key in given),
        f"""{name} must be a JSON object, as in '{{"enable_thinking": false}}'.""",
    )
    taken = ", ".join(sorted(given.keys() & _SET_BY_RENDER))
    require(not taken, f"{name} cannot set {taken}.")
    return dict(given)


@functools.cache
def refuse_runaway(conventions: Conventions) -> None:
    """Tries the template in a process of its own, since it is a program that came with a model."""
    if sys.platform == "win32":  # It has no limits on a process.
        return
    template = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", conventions.chat_template)
    given = json.dumps([template, conventions.named_tokens]).encode()
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=given, capture_output=True)
    require(
        trial.returncode == 0,
        f"The model's chat template takes over {_TRIAL_SECONDS} seconds, {_TRIAL_BYTES >> 20} MB "
        "or a million characters for a short conversation.",
    )

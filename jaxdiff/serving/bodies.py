"""The JSON that the routes take. A field that none of these names is an option of the sampler."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from jaxdiff.errors import require
from jaxdiff.inference.token_scores import MOST_ALTERNATIVES
from jaxdiff.serving.limits import MAX_CHOICES, MAX_MESSAGES

# OpenAI's fields that say nothing of the text.
_IGNORED = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
)
# Those that are not supported, with the values that turn them off.
_TURNED_OFF: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "best_of": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    **{name: [] for name in ("audio", "prediction", "verbosity", "web_search_options")},
}
# Other servers' values for "off", with ours.
_ALSO_OFF: dict[str, tuple[Any, Any]] = {"top_k": (-1, 0), "top_p": (0, 1.0)}
Count = Annotated[int, Field(ge=1)]
Ids = Annotated[list[int], Field(min_length=1)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients send null for what they leave unset."""
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


class TextPart(_Strict):
    """One part of a message."""

    model_config: ClassVar = ConfigDict(extra="ignore")

    type: Literal["text"]
    text: str


class Message(_Strict):
    """Clients send an answer back with whatever came with it, such as its `reasoning_content`."""

    model_config: ClassVar = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str = ""
    tool_calls: list[Any] = Field([], max_length=0)

    def for_template(self) -> dict[str, str]:
        """Returns it as chat templates read it."""
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class StreamOptions(_Strict):
    """OpenAI's. No stream is padded, whatever `include_obfuscation` says."""

    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Strict):
    """What every route takes."""

    model_config: ClassVar = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    seed: int | None = None
    temperature: float | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str = ""

    def options(self) -> dict[str, Any]:
        """Returns the options of `generate`. Refuses a field of OpenAI's that is not supported."""
        fields = dict(self.model_extra or {})
        if fields.get("tool_choice") == "none":
            fields.pop("tools", None)
        for name in fields.keys() & _TURNED_OFF.keys():
            require(fields[name] in _TURNED_OFF[name], f"{name} is not supported.")
        options = {key: x for key, x in fields.items() if key not in (*_IGNORED, *_TURNED_OFF)}
        options |= {key: ours for key, (off, ours) in _ALSO_OFF.items() if options.get(key) == off}
        if self.temperature is not None:
            options["temperature"] = self.temperature
        variables: dict[str, Any] = {}
        if effort := self.reasoning_effort:
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return options | {"chat_template_kwargs": variables | self.chat_template_kwargs}


class OpenAiBody(Body):
    """What OpenAI's two routes share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] = []
    stream_options: StreamOptions = StreamOptions()

    @property
    def most_tokens(self) -> int | None:
        """Under either of its names."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        """The stop strings. An empty one is none."""
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class ChatBody(OpenAiBody):
    """Of /v1/chat/completions."""

    messages: Messages
    prefix: str = ""
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class CompletionBody(OpenAiBody):
    """Of /v1/completions."""

    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, max_length=MAX_CHOICES)]
    suffix: str = ""
    logprobs: Alternatives | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each as a text or as token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class GenerateBody(Body):
    """Of /v1/generate. It has a prompt, or messages."""

    prompt: str = ""
    messages: Messages | None = None
    prefix: str = ""
    max_tokens: Count | None = None


class InfillBody(Body):
    """Of /v1/infill. A draft has `___` for each gap, or is a list of keywords."""

    draft: str | list[str]
    source: str | None = None
    tokens: int | list[int] | None = None


class EditBody(Body):
    """Of /v1/edit."""

    text: str

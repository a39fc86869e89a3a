"""The sizes that a server takes."""

from dataclasses import dataclass

from jaxdiff.errors import require

MAX_BODY_BYTES = 1_000_000
BODY_SECONDS = 30  # within which a request's body must arrive
UNREAD_SECONDS = 30  # after which a reply that its client does not read is dropped
MAX_CHARACTERS_A_TOKEN = 100  # A prompt with more for each that it may have is not tokenized.
MAX_CHOICES = 16  # texts that one request may ask for
MAX_MESSAGES = 1_000
MAX_OTHER_SAMPLERS = 8  # that requests may have compiled, beside those of the warm-up

_RANGES = {
    "batch_size": (1, 1_024),
    "max_queue": (0, 10_000),
    "max_prompt_tokens": (1, 131_072),
    "max_output_tokens": (1, 131_072),
    "cached_prompts": (0, 1_024),
}


@dataclass(frozen=True)
class Limits:
    """Each is a flag of `--mode=serve`."""

    batch_size: int = 8  # texts that are written at once
    max_queue: int = 64  # requests that may wait for those
    max_prompt_tokens: int = 2_048
    max_output_tokens: int = 1_024
    cached_prompts: int = 8  # finished requests whose keys and values are kept

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            require(
                least <= getattr(self, name) <= most, f"--{name} must be from {least} to {most:,}."
            )

"""`sampler=verified`: the text of left-to-right decoding, several tokens a pass.

A proposal stands only if it is the network's own choice. So proposals decide how many passes a text
takes, and nothing else. The pass is that of `speculative`.
"""

from dataclasses import dataclass
from typing import ClassVar

from jaxdiff.errors import require, require_choice
from jaxdiff.ops import tuned
from jaxdiff.sampling import phrases
from jaxdiff.sampling.canvas import check_lengths
from jaxdiff.sampling.left_to_right import Decoding
from jaxdiff.sampling.proposals import Guessing, Proposer
from jaxdiff.sampling.speculative import NOT_IN_EXPORTS, Speculative
from jaxdiff.types import SkippingNetwork

SOURCES = ("lookup", "phrases", "own", "drafter")


@dataclass(frozen=True)
class Verified(Speculative, algorithm="verified"):
    """Speculative decoding. Its two options change the number of passes, and never the text."""

    window: int = -1  # how many proposals a pass reads; -1 reads those that pay
    drafts: str = "auto"  # their SOURCES, joined by commas, or `none`; `auto` takes all that pay

    def proposer(self, model: Decoding) -> Proposer:
        """Returns the sources and the window that the options ask for, or that suit the device."""
        task = model.task
        rows = task.shaping_rows or len(model.end)
        guessing: Guessing | None = model.method.guessing(task)
        sources = self.named_sources
        drafted = getattr(model.net, "draft_masks", 0)
        if self.drafts == "auto" and drafted:
            sources = ["drafter"]
        elif self.drafts == "auto":
            guesses = bool(guessing and guessing.is_trained) and tuned.affords_masks(rows)
            sources = ["lookup", *["phrases"] * bool(task.phrases), *["own"] * guesses]
        require(
            task.phrases or "phrases" not in sources,
            "This model has no common phrases to draft from. Training collects them in the "
            "workdir, and an export holds none.",
        )
        require(
            guessing or "own" not in sources,
            "A left-to-right model has no guesses of its own to draft from. configs/drafter.py "
            "teaches it some.",
        )
        require(
            drafted or "drafter" not in sources,
            "This model was opened with no drafter. Name one with --drafter, or load's drafter.",
        )
        drafted *= "drafter" in sources
        masks = guessing.masks if guessing and "own" in sources else 0
        window = self.window
        pass_costs = None
        if window < 0 and drafted:
            window = drafted
        elif window < 0:
            if isinstance(model.net, SkippingNetwork) and not masks:
                pass_costs = model.net.pass_costs
            window = tuned.draft_window(rows, masks, skips=pass_costs is not None)
        window = min(window, model.opening_length + model.num_steps - 2)
        if not {"lookup", "phrases"} & set(sources):
            window = min(window, max(masks, drafted))
        return Proposer(
            window=window,
            masks=min(masks, window),
            mask=guessing.mask if guessing else task.vocabulary.pad,
            looks_up="lookup" in sources,
            table=phrases.table(task.phrases) if "phrases" in sources else None,
            pass_costs=pass_costs,
            drafted=min(drafted, window),
            in_order=model.method.needs.markov_head,
        )

    @property
    def named_sources(self) -> list[str]:
        """The sources that `drafts` lists."""
        return [] if self.drafts in ("auto", "none") else self.named_drafts

    @property
    def named_drafts(self) -> list[str]:
        """The words of `drafts`."""
        return [name.strip() for name in self.drafts.split(",")]

    def check(self) -> None:
        super().check()
        require(self.window >= -1, "window must not be negative, except -1 for automatic.")
        for name in self.named_sources:
            require_choice("drafts, unless it is auto or none,", name, SOURCES)


@dataclass(frozen=True)
class VerifiedDenoiser(Verified, algorithm="verified"):
    """`Verified` with the options that it has under `two_step` and `mdm`."""

    lacks: ClassVar = ("steps", *NOT_IN_EXPORTS)  # On these models `steps` asks for a canvas.

    def check(self) -> None:
        super().check()
        check_lengths(self.min_length, self.max_length)

"""Parts a reply's thinking, between `<think>` and `</think>`, from its answer."""

from jaxdiff.inference.detokenizer import without_start_of

OPENS = "<think>"
CLOSES = "</think>"


def split(text: str, is_whole: bool, is_opened: bool = False) -> tuple[str, str]:
    """Returns the thinking and the answer. As a text that is not whole grows, so does each.

    The thinking `is_opened` if the chat template has written its first tag.
    """
    start = text.lstrip()
    if not (is_opened or start.startswith(OPENS)):
        may_open = not is_whole and OPENS.startswith(start)
        return "", "" if may_open else text
    inside, has_closed, answer = (text if is_opened else start[len(OPENS) :]).partition(CLOSES)
    if not (has_closed or is_whole):
        inside = without_start_of([CLOSES], inside)
    return inside.strip(), answer.lstrip("\n")

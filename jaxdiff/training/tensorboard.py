"""TensorBoard's event files."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from jaxdiff.errors import printable


class TensorBoardWriter:
    """Writes scalars and texts to an event file in `folder`, in the background."""

    def __init__(self, folder: Path, step: int) -> None:
        """TensorBoard hides what an earlier attempt logged after `step`."""
        self._writer = EventFileWriter(str(folder.absolute()), flush_secs=10)
        self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, group: str, step: int, values: Mapping[str, float]) -> None:
        """Each value goes under the tag GROUP/NAME."""
        for name, value in values.items():
            self._add(step, summary=scalar_pb(f"{group}/{name}", value))

    def texts(self, tag: str, step: int, texts: Mapping[str, str]) -> None:
        """One entry, with a labelled line for each text that is not empty."""
        # TensorBoard reads Markdown, in which an indented line stays text.
        lines = [f"    {name:>10}: {printable(text)}" for name, text in texts.items() if text]
        self._add(step, summary=text_pb(tag, "\n".join(lines)))

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))

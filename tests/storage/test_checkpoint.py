"""Saves that run in the background."""

import threading

import jax.numpy as jnp
import orbax.checkpoint as ocp

from jaxdiff.storage.checkpoint import Checkpoints, restore
from jaxdiff.storage.ownership import Claimed


def test_notes_are_saved_as_they_were_when_the_save_was_asked_for(tmp_path, monkeypatch):
    changed = threading.Event()
    write = ocp.JsonCheckpointHandler._save_fn

    async def write_late(*arguments, **options):
        assert changed.wait(30)
        return await write(*arguments, **options)

    monkeypatch.setattr(ocp.JsonCheckpointHandler, "_save_fn", write_late)
    losses = [1.0]
    with Checkpoints(Claimed(tmp_path), keep=1) as checkpoints:
        checkpoints.save(1, {"params": {"w": jnp.zeros(2)}}, {"losses": losses})
        losses.append(2.0)
        changed.set()
    assert restore(tmp_path, lambda _: {}).notes["losses"] == [1.0]

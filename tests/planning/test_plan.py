"""Plans. Without the cuda extra, the CPU stands in for the cards."""

import dataclasses
import json
import subprocess

import jax
import jax.numpy as jnp
import pytest
from helpers import command

from jaxdiff.distributed import hardware
from jaxdiff.main import main
from jaxdiff.planning import cards, plan, programs

PROGRAM = """\
HloModule step

%scatter (x: f32[64]) -> f32[8] {
  %x = f32[64]{0} parameter(0)
  ROOT %piece = f32[8]{0} reduce-scatter(%x), dimensions={0}
}

%body (y: bf16[4,8]) -> bf16[4,8] {
  %y = bf16[4,8]{1,0} parameter(0)
  %fused = (bf16[4,8]{1,0}, u8[0]{0}) custom-call(%y), custom_call_target="__cudnn$fmhaSoftmax"
  %begun = bf16[4,8]{1,0} all-reduce-start(%y)
  ROOT %summed = bf16[4,8]{1,0} all-reduce-done(%begun)
}

%unused (z: f32[9]) -> f32[9] {
  ROOT %head = f32[9]{0} custom-call(), custom_call_target="__gpu$xla.gpu.triton"
}

ENTRY %main (a: f32[64]) -> f32[8] {
  %loop = bf16[4,8]{1,0} while(%b), body=%body
  %start = ((f32[64]{0}), f32[8]{0}) async-start(%a), calls=%scatter
  ROOT %end = f32[8]{0} async-done(%start), calls=%scatter
}
"""


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_programs_kernels_and_exchanges_are_read():
    program = programs.instructions(PROGRAM)
    assert programs.kernels(program) == ["attention"]
    assert [(exchange.size, exchange.in_loop) for exchange in programs.collectives(program)] == [
        (64, True),
        (32, False),
    ]


def test_a_copy_of_a_cache_in_a_loop_is_found_and_an_update_is_not():
    def count(read):
        def step(carry):
            place, cache, total = carry
            cache = jax.lax.dynamic_update_slice(cache, total[None], (place, 0))
            rows = read(cache)
            return place + 1, cache, jnp.ones(len(rows)) @ rows

        loop = jax.jit(lambda *carry: jax.lax.while_loop(lambda x: x[0] < 9, step, carry))
        compiled = loop.lower(0, jnp.ones((99, 64)), jnp.ones(64)).compile()
        return programs.copies(programs.instructions(compiled.as_text()), [4 * 99 * 64])

    assert count(lambda cache: cache) == 0
    assert count(lambda x: jax.lax.optimization_barrier(jnp.pad(x, ((0, 1), (0, 0))))) > 0


def test_host_stops_are_branches_and_loops_of_unknown_length_within_a_loop():
    def count(step):
        compiled = (
            jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() < 99, step, x))
            .lower(jnp.ones(4))
            .compile()
        )
        return programs.host_stops(programs.instructions(compiled.as_text()))

    assert count(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: jnp.exp(x), x)) == 0
    assert count(lambda x: jax.lax.fori_loop(0, x[0].astype(int), lambda _, x: jnp.exp(x), x)) == 1
    assert count(lambda x: jax.lax.cond(x[0] > 2, jnp.sort, jnp.cumsum, x)) == 1


def test_without_the_cuda_extra_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(hardware, "has_cuda_plugin", lambda: False)
    assert (
        main(["--mode=plan", "--config=configs/xsum.py", "--accelerator=h100", "--devices=8"]) == 1
    )
    assert "pip install '.[cuda]'" in capsys.readouterr().err


def test_a_run_that_does_not_fit_is_told_a_microbatch_that_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plan, "absent_devices", lambda *_: jax.devices())
    monkeypatch.setitem(
        cards.CARDS, "h100", dataclasses.replace(cards.CARDS["h100"], memory=40_000_000)
    )

    def planned(microbatch):
        changes = {
            "train.microbatch_size": microbatch,
            "model.layers": 1,
            "model.width": 16,
            "model.heads": 2,
        }
        flags = [
            f"--config.{key}={value}"
            for key, value in (changes | {"data.vocabulary_size": 1000}).items()
        ]
        assert (
            main(
                [
                    "--mode=plan",
                    "--config=configs/custom.py:ilm",
                    "--config.data.source=",
                    "--config.eval.batch_size=1",
                    "--workdir=run",
                    *flags,
                ]
            )
            == 0
        )
        return json.loads((tmp_path / "run/plan.json").read_text())

    large = planned(64)
    fewer = large["fits_with"]["train.microbatch_size"]
    assert (large["fits"], large["sample"]["fits"]) == (False, True)
    assert f"--config.train.microbatch_size={fewer} fits" in capsys.readouterr().out
    small = planned(fewer)
    assert (small["fits"], small["fits_with"]) == (True, {})
    assert small["train"]["memory_bytes"] <= 30_000_000 < large["train"]["memory_bytes"]


@pytest.mark.skipif(
    not hardware.has_cuda_plugin(), reason="It needs the cuda extra; see make plan-check."
)
def test_the_quick_start_compiles_for_h100s(tmp_path):
    subprocess.run(
        command("--mode=plan", "--config=configs/quickstart.py", "--devices=2"), check=True
    )
    figures = json.loads((tmp_path / "runs/quickstart/plan.json").read_text())
    assert figures["train"]["kernels"] == figures["sample"]["kernels"] == ["attention", "head"]
    assert figures["train"]["collective_bytes"] > 0

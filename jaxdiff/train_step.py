"""The one compiled training step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from jaxdiff import canvas, networks
from jaxdiff.blueprint import Blueprint
from jaxdiff.data.batches import Microbatches
from jaxdiff.networks import Params
from jaxdiff.optimizer import make_optimizer
from jaxdiff.randomness import root_key, row_keys
from jaxdiff.types import Batch, Loss

State = dict[str, Any]  # the items of a checkpoint
Metrics = dict[str, dict[str, Float[Array, ""]]]  # "means" and "counts", by name


def initial_state(config: ConfigDict, params: Params) -> State:
    return {"params": params, "optimizer": make_optimizer(config.train).init(_trainable(config, params))}


def make_step(
    config: ConfigDict, blueprint: Blueprint, shapes: Sequence[tuple[int, int]]
) -> Callable[[State, Microbatches, Int[Array, ""]], tuple[State, Metrics]]:
    """`step` counts from 0."""
    optimizer = make_optimizer(config.train)

    def train_step(state: State, data: Microbatches, step: Int[Array, ""]) -> tuple[State, Metrics]:
        key = jax.random.fold_in(root_key(config.seed, "train"), step)
        progress = (step + 1) / config.train.steps
        trainable = _trainable(config, state["params"])

        def objective(trainable: Params, shape: tuple[int, int], index: Array) -> tuple[Array, Loss]:
            batch, number, real = jax.tree.map(lambda x: x[index], data[:3])
            net = blueprint.network(state["params"] | trainable)
            trimmed = Batch(*map(canvas.trim, batch, shape))
            loss = blueprint.method.loss(blueprint.task, net, trimmed, row_keys(key, number), progress)
            sums = jax.tree.map(lambda x: jnp.where(real, x, 0.0).sum(), loss)
            return sums.total, sums

        gradient, sums = _accumulate(functools.partial(jax.grad(objective, has_aux=True), trainable), shapes, data)
        weight = jnp.maximum(sums.weight, 1e-9)
        gradient = jax.tree.map(lambda x: x / weight, gradient)
        updates, optimizer_state = optimizer.update(gradient, state["optimizer"], trainable)
        params = state["params"] | optax.apply_updates(trainable, updates)

        means = {name: total / weight for name, total in {"loss": sums.total, **sums.terms}.items()}
        metrics = {"means": means | {"gradient_norm": optax.tree.norm(gradient)}, "counts": sums.counts}
        return {"params": params, "optimizer": optimizer_state}, metrics

    return train_step


def _accumulate(
    compute: Callable[[tuple[int, int], Array], Any], shapes: Sequence[tuple[int, int]], data: Microbatches
) -> Any:
    """Sums `compute(shape, index)` over the microbatches: one loop a shape, each as long as the batch needs."""
    first = jnp.int32(0)
    if len(shapes) == len(data.number) == 1:
        return compute(shapes[0], first)

    def add(shape: tuple[int, int], index: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, compute(shape, index))

    total = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: compute(shapes[0], first)))
    for position, shape in enumerate(shapes):
        total = jax.lax.fori_loop(
            data.bounds[position], data.bounds[position + 1], functools.partial(add, shape), total
        )
    return total


def _trainable(config: ConfigDict, params: Params) -> Params:
    frozen = config.train.freeze_embeddings
    return {name: array for name, array in params.items() if not (frozen and networks.is_embedding(name))}

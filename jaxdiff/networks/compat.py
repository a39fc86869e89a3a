"""Importing this lets Flax 0.12.12 and older be imported on jax 0.12.2.

Those releases ask a private table of JAX whether a type is a pytree node, and jax 0.12.2 dropped
the table.
"""

import jax
from jax._src import tree_util


class _NodeTypes:
    def __contains__(self, candidate: type) -> bool:
        return jax.tree_util.is_tree_node(candidate)


vars(tree_util).setdefault("_registry", _NodeTypes())

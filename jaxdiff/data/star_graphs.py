"""Star graphs are directed chains that share one centre node.

The task is the path from a start to a goal.
"""

import itertools
import random
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    """The sizes of the graphs at one difficulty. Nodes are numbers below `labels`."""

    chains: int
    fewest_nodes: int
    most_nodes: int
    after_centre: int  # the fewest nodes that follow the centre in a chain
    labels: int

    def draw(self, rng: random.Random) -> tuple[Hashable, str, str]:
        """The graph, the source and the target.

        The source is `u v u v … start goal`. The target is the first chain as edges, `a b b c c d`.
        """
        centre, *free = rng.sample(range(self.labels), self.labels)
        chains = []
        for _ in range(self.chains):
            nodes = rng.randint(self.fewest_nodes, self.most_nodes)
            chain = [free.pop() for _ in range(nodes - 1)]
            chain.insert(rng.randint(0, len(chain) - self.after_centre), centre)
            chains.append(chain)
        edges = [edge for chain in chains for edge in itertools.pairwise(chain)]
        rng.shuffle(edges)
        path = chains[0]
        graph = tuple(sorted(edges))
        source = _spell([*edges, (path[0], path[-1])])
        target = _spell(list(itertools.pairwise(path)))
        return graph, source, target


def _spell(pairs: list[tuple[int, int]]) -> str:
    return " ".join(f"{first} {second}" for first, second in pairs)


LEVELS = {
    "star_easy": Level(chains=3, fewest_nodes=5, most_nodes=5, after_centre=4, labels=20),
    "star_medium": Level(chains=3, fewest_nodes=3, most_nodes=6, after_centre=2, labels=20),
    "star_hard": Level(chains=5, fewest_nodes=6, most_nodes=12, after_centre=5, labels=56),
    # Not the paper's: small graphs with the hard level's labels, as its curriculum.
    "star_short": Level(chains=2, fewest_nodes=3, most_nodes=6, after_centre=2, labels=56),
}

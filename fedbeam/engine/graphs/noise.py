"""Finds a graph's randomness, and seeds it. Searching a graph imports TensorFlow."""

import dataclasses
import functools
import re
import struct
from collections.abc import Iterable

from fedbeam.engine.graphs.graph import BRANCH_OPS, CALL_OPS, Graph
from fedbeam.engine.graphs.rewrites import separate_sites
from fedbeam.privacy.seeds import Seed
from fedbeam.protos.graphs_pb2 import GraphDef, NodeDef

# These take their randomness from the clock, from Python, or from seeds that are inputs.
_UNSEEDABLE = re.compile(
    r"Timestamp|NonDeterministicInts|(Eager)?PyFunc.*|Anonymous.*SeedGenerator"
    r"|(Experimental)?(Shuffle(AndRepeat)?|Random|Sampling)Dataset.*"
)
_SEEDED_BY_STATE = re.compile(r"State(less|ful).*Normal.*")
# These reuse the functions that they call, so a seeded op draws new numbers in each call. Other
# callers, such as datasets, start a function afresh, and a seed would repeat its noise.
_SEEDABLE_CALLERS = CALL_OPS | BRANCH_OPS | {"While", "StatelessWhile"}


@dataclasses.dataclass(frozen=True)
class Noise:
    """The kinds of random op in a graph, by where their seeds come from."""

    secret: tuple[str, ...] = ()
    """From the attempt's secret."""
    fixed: tuple[str, ...] = ()
    """From the plan, so that every round draws the same numbers."""
    in_state: tuple[str, ...] = ()
    """From the server state."""
    unseedable: tuple[str, ...] = ()
    """From nothing that we can set. Such a graph runs unseeded, and cannot be replayed."""

    def __bool__(self) -> bool:
        return any(dataclasses.astuple(self))

    def __or__(self, other: "Noise") -> "Noise":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Noise(*(tuple(sorted({*ours, *theirs})) for ours, theirs in pairs))


def find_noise(graph: Graph, roots: Iterable[str]) -> Noise:
    """Returns the kinds of random op that the roots need."""
    if not any(
        is_random(op) or _UNSEEDABLE.fullmatch(op) or _SEEDED_BY_STATE.fullmatch(op)
        for op in graph.ops
    ):
        return Noise()
    nodes = list(graph.with_callees(graph.dependencies(roots)))
    unseedable = [node for node in nodes if _UNSEEDABLE.fullmatch(node.op)]
    for node in nodes:
        is_seedable = node.op in _SEEDABLE_CALLERS or node.op in graph.functions
        if not is_seedable and graph.callees(node):
            unseedable += filter(_needs_seed, graph.with_callees([node]))

    def kinds(found: Iterable[NodeDef]) -> tuple[str, ...]:
        return tuple(sorted({node.op for node in found}))

    return Noise(
        secret=kinds(filter(_needs_seed, nodes)),
        fixed=kinds(node for node in nodes if is_random(node.op) and not _needs_seed(node)),
        in_state=kinds(node for node in nodes if _SEEDED_BY_STATE.fullmatch(node.op)),
        unseedable=kinds(unseedable),
    )


def seed_random_ops(definition: GraphDef, seed: Seed) -> None:
    """Gives each unseeded op, at each call of its function, a stream of its own. In place."""
    for site in separate_sites(definition, _needs_seed):
        numbers = struct.unpack_from("<qq", seed.derive(site.path).secret)
        site.node.attr["seed"].i, site.node.attr["seed2"].i = numbers


@functools.cache
def is_random(op: str) -> bool:
    """Whether ops of this kind draw random numbers, with a seed that their attributes can set."""
    from fedbeam.compat.tensorflow import op_definition

    return any(attr.name == "seed2" for attr in op_definition(op).attr)


def _needs_seed(node: NodeDef) -> bool:
    seeds = (node.attr[key].i for key in ("seed", "seed2") if key in node.attr)
    return is_random(node.op) and not any(seeds)

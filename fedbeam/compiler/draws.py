"""Makes sure that a random number is drawn once, although TFF's compiler may copy its op.

A copy in each half of a round would give two numbers. Reading the clock counts as a draw too.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable

from fedbeam.compiler.checks import Block, parts_of
from fedbeam.compiler.federated import tff
from fedbeam.compiler.graphs import as_local, result_names
from fedbeam.compiler.values import unplaced
from fedbeam.engine.graphs.graph import Graph
from fedbeam.engine.graphs.noise import find_noise
from fedbeam.errors import PlanError
from fedbeam.protos.graphs_pb2 import GraphDef

_blocks = tff.framework


@dataclasses.dataclass(frozen=True)
class SplitRound:
    """A round in two parts, of which the second draws nothing before its broadcast."""

    draw: tff.Computation
    """A TensorFlow computation from the state to what is drawn."""
    rest: tff.Computation
    """A next computation whose state is the pair of the real state and what was drawn."""


class _Steps:
    """The calls of a next computation in order, each by the name of its result."""

    def __init__(self, computation: tff.Computation) -> None:
        self.function = _blocks.to_call_dominant(computation.to_building_block())
        self.calls: dict[str, Block] = dict(self.function.result.locals)
        self.result = self.function.result.result
        self.uses = {name: self.named_in(call) for name, call in self.calls.items()}

    def named_in(self, block: Block) -> set[str]:
        return {each.name for each in parts_of(block, _blocks.Reference)} & self.calls.keys()

    def needed(
        self, names: Iterable[str], follows: Callable[[str], bool] = lambda name: True
    ) -> list[str]:
        """Returns these calls, and in turn what each of them uses if `follows` accepts it."""
        found = set(names)
        for name in reversed(self.calls):
            if name in found and follows(name):
                found |= self.uses[name]
        return [name for name in self.calls if name in found]

    def is_broadcast(self, name: str) -> bool:
        called = self.calls[name].function
        return isinstance(called, _blocks.Intrinsic) and bool(called.intrinsic_def().broadcast_kind)

    def is_aggregation(self, name: str) -> bool:
        called = self.calls[name].function
        is_intrinsic = isinstance(called, _blocks.Intrinsic)
        return is_intrinsic and bool(called.intrinsic_def().aggregation_kind)

    def is_placed(self, name: str) -> bool:
        return isinstance(self.calls[name].type_signature, tff.FederatedType)

    def unplaced_sources(self, name: str) -> list[str]:
        """Returns the calls with no placement that lead straight to this one."""
        sources = self.needed(self.uses[name], lambda each: not self.is_placed(each))
        return [each for each in sources if not self.is_placed(each)]

    def draws(self, name: str) -> bool:
        compiled = parts_of(self.calls[name], _blocks.CompiledComputation)
        return any(map(_is_random, compiled))


def check_draws_are_placed(computation: tff.Computation) -> None:
    """Raises a PlanError if a draw with no placement would be made again in another place."""
    steps = _Steps(computation)
    drawn = {name for name in steps.calls if not steps.is_placed(name) and steps.draws(name)}
    used: set[str] = set()
    for name in filter(steps.is_placed, steps.calls if drawn else ()):
        own = drawn.intersection(steps.unplaced_sources(name))
        at_server = steps.calls[name].type_signature.placement is tff.SERVER
        if own & used or (own and (not at_server or steps.is_aggregation(name))):
            raise PlanError(
                "next draws a random number, or reads the clock, outside any placement, so each "
                "client and each use would get another value. Draw it once with "
                "tff.federated_eval(draw, tff.SERVER), and broadcast it."
            )
        used |= own


def split_off_draws(computation: tff.Computation) -> SplitRound | None:
    """Returns the round in two parts, if a draw is broadcast and also used by the server step.

    A MapReduceForm keeps nothing from the broadcast to that step, so it would draw twice.
    """
    steps = _Steps(computation)
    early = steps.needed(filter(steps.is_broadcast, steps.calls))
    late = set(
        steps.needed(steps.named_in(steps.result), lambda name: not steps.is_aggregation(name))
    )
    drawn = [
        name
        for name in filter(steps.is_placed, early if late.intersection(early) else ())
        if any(map(steps.draws, [name, *steps.unplaced_sources(name)]))
    ]
    if late.isdisjoint(drawn):
        return None
    state_type, data_type = computation.type_signature.parameter
    draw, given = _draw(steps, drawn, state_type), _given_draws(steps, drawn)
    both = tff.FederatedType((state_type.member, unplaced(draw.type_signature.result)), tff.SERVER)

    @tff.federated_computation(both, data_type)
    def rest(state: tff.Value, data: tff.Value) -> tuple[tff.Value, tff.Value]:
        result = given((state[0], data), [state[1][index] for index in range(len(drawn))])
        return tff.federated_zip((result[0], state[1])), result[1]

    zipped = tff.federated_computation(lambda state: tff.federated_zip(draw(state)), state_type)
    return SplitRound(as_local(zipped), rest)


def _draw(steps: _Steps, drawn: Collection[str], state_type: tff.Type) -> tff.Computation:
    """Returns the computation from the state to the results of these calls."""
    parameter = _blocks.Struct([_blocks.Reference("state", state_type)])  # They read no data.
    calls = [(name, steps.calls[name]) for name in steps.needed(drawn)]
    results = [_blocks.Reference(name, steps.calls[name].type_signature) for name in drawn]
    body = _blocks.Block(
        [(steps.function.parameter_name, parameter), *calls], _blocks.Struct(results)
    )
    return _as_computation(_blocks.Lambda("state", state_type, body))


def _given_draws(steps: _Steps, drawn: Collection[str]) -> tff.Computation:
    """Returns next with the results of these calls as a second argument."""
    types = [steps.calls[name].type_signature for name in drawn]
    both = _blocks.Reference("both", tff.StructType([steps.function.parameter_type, types]))
    results = _blocks.Selection(both, index=1)
    calls = {steps.function.parameter_name: _blocks.Selection(both, index=0), **steps.calls}
    calls |= {name: _blocks.Selection(results, index=at) for at, name in enumerate(drawn)}
    body = _blocks.Block(list(calls.items()), steps.result)
    return _as_computation(_blocks.Lambda(both.name, both.type_signature, body))


def _as_computation(function: Block) -> tff.Computation:
    return _blocks.ConcreteComputation.from_building_block(_blocks.to_call_dominant(function))


def _is_random(compiled: Block) -> bool:
    body = compiled.proto.tensorflow
    graph = Graph(GraphDef.FromString(body.graph_def.value))
    noise = find_noise(graph, [*result_names(body), body.initialize_op])
    return bool(noise.secret or noise.fixed or noise.unseedable)

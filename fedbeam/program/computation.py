"""A TFF computation that runs as a round."""

from collections.abc import Callable
from typing import Any

from fedbeam.clients.protocol import check_name
from fedbeam.compiler import compile_next
from fedbeam.compiler.checks import check_next
from fedbeam.compiler.client import Selectors, as_preprocessing, example_selectors
from fedbeam.compiler.federated import tff
from fedbeam.errors import CallError, ComputationError, PlanError
from fedbeam.protos import Plan


class FederatedComputation(tff.Computation):
    """Wraps `(state@SERVER, data@CLIENTS) -> (state@SERVER, metrics@SERVER)`.

    Args:
        name: Names the devices' task, and the computation's run.
        preprocess: Turns a dataset of serialized examples into the computation's client data.

    Raises:
        ComputationError: The computation cannot be a round.
    """

    def __init__(
        self,
        computation: tff.Computation,
        name: str,
        *,
        preprocess: Callable[..., Any] | None = None,
    ) -> None:
        self.name = check_name("computation", name)
        if not isinstance(computation, tff.framework.ConcreteComputation):
            raise ComputationError(
                f"The computation {name} is a {type(computation).__name__}. "
                "Give a tff.federated_computation with its types, such as a process's next."
            )
        try:
            check_next(computation)
            self.state_type, self.data_type = computation.type_signature.parameter
            if preprocess is not None:
                preprocess = traced = as_preprocessing(preprocess, self.data_type)
                self.data_type = traced.type_signature.parameter
            example_selectors(self.data_type, None)
        except PlanError as error:
            raise ComputationError(f"The computation {name} cannot be a round: {error}") from None
        self.wrapped_computation, self._preprocess = computation, preprocess
        self._plans: dict[tuple[bytes, ...], Plan] = {}

    @property
    def type_signature(self) -> tff.FunctionType:
        return self.wrapped_computation.type_signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = tff.framework.get_context_stack().current
        if not isinstance(context, tff.program.FederatedContext):
            raise CallError(
                f"{self.name} was called outside its context. "
                "Call it within `with fedbeam.program.FederatedContext(...)`."
            )
        fields = [*((None, argument) for argument in args), *kwargs.items()]
        return context.invoke(self, tff.structure.Struct(fields))

    def __hash__(self) -> int:
        return hash((self.wrapped_computation, self.name))

    def arguments(self, given: Any) -> tuple[Any, Any]:
        """Returns the state and the selection of clients, given by position or by name."""
        names = [name for name, _ in tff.structure.iter_elements(self.type_signature.parameter)]
        try:
            fields = tff.structure.to_elements(tff.structure.from_container(given))
            values = {i if n is None else names.index(n): v for i, (n, v) in enumerate(fields)}
            if len(fields) == 2:
                return values[0], values[1]
        except (TypeError, ValueError, KeyError):
            pass
        raise CallError(
            f"{self.name} takes two arguments. Give the state, and what `select(n)` returns."
        )

    def plan(self, selectors: Selectors) -> Plan:
        """Returns the plan, which is compiled once for each choice of selectors."""
        chosen = example_selectors(self.data_type, selectors)
        key = tuple(selector.SerializeToString(deterministic=True) for selector in chosen)
        if key not in self._plans:
            self._plans[key] = compile_next(
                self.wrapped_computation, preprocess=self._preprocess, selectors=chosen
            )
        return self._plans[key]

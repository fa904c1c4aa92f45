"""What a tensor's name in a savepoint says about it."""

from collections.abc import Iterable


def state_names(names: Iterable[str]) -> list[str]:
    """A savepoint may also hold its round's metrics, which are never read back."""
    return [name for name in names if name.partition("/")[0] != "metrics"]


def model_weights(names: Iterable[str]) -> list[str]:
    """The tensors that TFF's learning processes mark as the model. Other plans mark none."""
    return [name for name in state_names(names) if "model_weights" in name]

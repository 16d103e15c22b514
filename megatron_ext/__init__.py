"""The model, its objectives and their trainer."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .transformers_models.wrapping import with_objectives

__all__ = ["with_objectives"]


def __getattr__(name: str) -> Any:
    """Load torch only once `with_objectives` is asked for, so that the command line starts at once."""
    if name != "with_objectives":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .transformers_models.wrapping import with_objectives

    return with_objectives

"""Remembers what operators return on the meta device, whose kernels are slow Python and see the same shapes often."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """List the tensors among an operator's arguments or results, which nest one level at most."""
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


class ShapeCache:
    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}  # an input's number, or a new tensor's size, strides and type

    def __call__(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if operator.is_view or operator.namespace != "aten":
            return operator(*arguments, **keywords)
        inputs = tensors_in([*arguments, *keywords.values()])
        key = operator, _signature(arguments), _signature(list(keywords.items()))
        if (known := self._results.get(key)) is not None:
            if isinstance(known, int):
                return inputs[known]
            return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
        before = _signature(inputs)
        result = operator(*arguments, **keywords)
        if isinstance(result, Tensor) and result.is_meta and _signature(inputs) == before:
            same = [n for n, each in enumerate(inputs) if each.untyped_storage() is result.untyped_storage()]
            if not same:
                self._results[key] = _signature(result)
            elif len(same) == 1 and inputs[same[0]] is result:
                self._results[key] = same[0]
        return result


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)

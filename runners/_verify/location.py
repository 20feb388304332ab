"""Where in a tensor its error lies."""

import math

import torch
from torch import Tensor

from .._core.outcome import Norms, Place


def locate(error: Tensor, limits: Norms, time_axis: int | None) -> Place:
    size = _size(error)
    worst = tuple(int(index) for index in torch.unravel_index(size.argmax(), size.shape))
    spans = []
    for axis in range(size.ndim):
        slices = _by_index(size, axis)
        wrong = slices.amax(1) > limits.max
        if not wrong.any():
            # No one element stands out, so the RMS failed.
            wrong = slices.square().mean(1) > limits.rms**2
        indices = wrong.nonzero().flatten().tolist() or [worst[axis]]
        spans.append((indices[0], indices[-1]))
    return Place(worst, tuple(spans), tuple(size.shape), time_axis)


def by_step(error: Tensor, limits: Norms, time_axis: int) -> tuple[float, ...]:
    return tuple((_by_index(_size(error), time_axis).amax(1) / limits.max).tolist())


def first_step(place: Place, is_gradient: bool) -> int | None:
    """Gradients flow from the end, so there it is the last index."""
    return None if place.time_axis is None else place.spans[place.time_axis][is_gradient]


def describe_place(place: Place, is_gradient: bool) -> list[str]:
    if not place.shape:
        return []
    slices = (
        ":" if (first, last) == (0, size - 1) else str(first) if first == last else f"{first}:{last + 1}"
        for (first, last), size in zip(place.spans, place.shape, strict=True)
    )
    lines = [f"worst at index {list(place.worst)}; wrong within [{', '.join(slices)}] of shape {list(place.shape)}"]
    if (step := first_step(place, is_gradient)) is not None:
        line = f"first wrong at step {step}" + (", going backward from the end" if is_gradient else "")
        border = step + is_gradient
        if border % 8 == 0 and 0 < border < place.shape[place.time_axis or 0]:
            line += f": a border between chunks of {border & -border} steps or fewer?"
        lines.append(line)
    return lines


def _size(error: Tensor) -> Tensor:
    return error.abs().nan_to_num(math.inf, math.inf)


def _by_index(size: Tensor, axis: int) -> Tensor:
    return size.movedim(axis, 0).reshape(size.shape[axis], -1)

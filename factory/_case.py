"""A case: sizes, options, dtype, device and seed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._defaults import DTYPE_NAMES
from .._defaults import SIZES as SIZES

DTYPES: dict[str, torch.dtype] = {ours: getattr(torch, theirs) for ours, theirs in DTYPE_NAMES.items()}
ROUNDOFF = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Case:
    seqLength: int
    numLayers: int
    inputSize: int
    hiddenSize: int
    miniBatch: int
    numHeads: int
    device: torch.device
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    seed: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **keywords: Any) -> "Case":
        """From a creator's keywords. Whatever else they hold is kept as options."""
        sizes: dict[str, Any] = {}
        for name, default in SIZES.items():
            size = keywords.pop(name, default)
            if not isinstance(size, Integral) or int(size) < 1:
                raise ValueError(f"{name} is {size!r}; expected a whole number of at least 1")
            sizes[name] = int(size)
        device = torch.device(keywords.pop("device", None) or default_device())
        dtype, seed = keywords.pop("dtype", None) or torch.float32, keywords.pop("seed", None)
        return cls(**sizes, device=device, dtype=dtype, seed=seed, options=keywords)

    def keywords(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in SIZES}
        return {**sizes, "device": str(self.device), "dtype": self.dtype, "seed": self.seed, **self.options}

    @property
    def precision(self) -> str:
        """The name that --dtype takes."""
        names = (name for name, dtype in DTYPES.items() if dtype == self.dtype)
        return "tf32" if self.tf32 else next(names, "fp64" if self.dtype == torch.float64 else str(self.dtype))

    @property
    def training(self) -> bool:
        """False puts modules in eval mode, where cuDNN saves nothing for backward and dropout is off."""
        return bool(self.options.get("training", True))

    @property
    def directions(self) -> int:
        return 2 if self.options.get("bidirectional") else 1

    @property
    def projection(self) -> int:
        """An LSTM's proj_size, or 0."""
        return int(self.options.get("proj_size", 0))

    def resized(self, **sizes: Any) -> "Case":
        """A projection keeps its share of hiddenSize, which it must stay below."""
        case = replace(self, **sizes)
        if not self.projection:
            return case
        projection = max(1, self.projection * case.hiddenSize // self.hiddenSize)
        return replace(case, options={**self.options, "proj_size": projection})

    def reseed(self) -> None:
        if self.seed is not None:
            # Seeding devices that have not started takes milliseconds.
            is_cpu_alone = self.device.type == "cpu" and not torch.cuda.is_initialized()
            (torch.default_generator if is_cpu_alone else torch).manual_seed(self.seed)

    def randn(self, *shape: int) -> Tensor:
        """Drawn in fp32, so that every dtype sees the same values, rounded."""
        return torch.randn(shape, device=self.device, dtype=torch.float32).to(self.dtype)


def draw_norm(norm: torch.nn.LayerNorm, gain: float = 1) -> None:
    """At their usual 1 and 0, a kernel that ignored the weight and bias would pass."""
    torch.nn.init.uniform_(norm.weight, 0.5 * gain, 1.5 * gain)
    torch.nn.init.uniform_(norm.bias, -0.1, 0.1)

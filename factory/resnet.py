"""The resnet family: torchvision's ResNets on one batch of ImageNet's size. They are timed, and never verified."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from .._torchscript import trace
from .._unsupported import Unsupported
from ._bundle import Creator, ModelDef, simple_backward, simple_backward_setup
from ._case import Case
from ._family import Family
from ._peers import imported

BATCH = (32, 3, 224, 224)
TIMED_ONLY = "timed only, as ResNets have no reference here"


def imagenet_cnn_creator(arch: Callable[[], nn.Module], jit: bool = True) -> Creator:
    """A creator for the model that `arch()` builds, traced if `jit`. It ignores the sizes."""

    def creator(**keywords: Any) -> ModelDef:
        case = Case.of(**keywords)
        case.reseed()
        model = arch().to(case.device, case.dtype).train(case.training)
        x = case.randn(*BATCH).requires_grad_()
        forward = trace(model, x) if jit else model
        return ModelDef((x,), list(forward.parameters()), forward, simple_backward_setup, simple_backward)

    return creator


def torchvision_creator(name: str, jit: bool) -> Creator:
    return imagenet_cnn_creator(lambda: getattr(imported("torchvision.models", "torchvision"), name)(), jit)


def _no_reference(*_: object) -> NoReturn:
    raise Unsupported(TIMED_ONLY)


FAMILY = Family(name="resnet", control="resnet18", sizes=(), draw=_no_reference, reference=_no_reference, regimes=())

"""The lstm family: torch.nn.LSTM's function."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._unsupported import Unsupported
from ..cells import lstm_cell
from . import _lstm_loops as loops
from ._bundle import ModelDef, flatten_list, lstm_backward_setup, simple_backward, tensors_in
from ._case import Case
from ._compilers import Function, compiled, scripted, with_graph_for
from ._family import Family, Layout, Tensors
from ._lstm_loops import State
from ._lstm_reference import lstm_reference, plain_cell, to_15_bits


def lstm_inputs(
    seqLength: int = 100,
    numLayers: int = 1,
    inputSize: int = 512,
    hiddenSize: int = 512,
    miniBatch: int = 64,
    dropout: float = 0.0,
    return_module: bool = False,
    device: str | torch.device | None = None,
    seed: int | None = None,
    **keywords: Any,
) -> tuple[Tensor, State, list[list[nn.Parameter]], nn.LSTM | None]:
    """x, (h0, c0), the weights of each layer, and the nn.LSTM that holds them if asked for."""
    sizes = {"seqLength": seqLength, "numLayers": numLayers, "inputSize": inputSize, "hiddenSize": hiddenSize}
    case = Case.of(**sizes, miniBatch=miniBatch, device=device, seed=seed, **keywords)
    x, state = draw_data(case)
    module = draw_module(case, dropout)
    return x, state, module.all_weights, module if return_module else None


def draw_data(case: Case) -> tuple[Tensor, State]:
    case.reseed()
    return case.randn(case.seqLength, case.miniBatch, case.inputSize), draw_state(case)


def draw_state(case: Case) -> State:
    shape = case.numLayers, case.miniBatch, case.hiddenSize
    return case.randn(*shape), case.randn(*shape)


def draw_module(case: Case, dropout: float = 0.0) -> nn.LSTM:
    dropout = dropout if case.numLayers > 1 else 0.0  # nn.LSTM warns that it does nothing there
    module = nn.LSTM(
        case.inputSize, case.hiddenSize, case.numLayers, dropout=dropout, device="cpu", dtype=torch.float32
    )
    # cuDNN runs bf16, but PyTorch leaves it off the list of dtypes whose weights it packs, and would copy them in
    # every call.
    packed = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    unlisted = {case.dtype} - packed
    packed |= unlisted
    try:
        return module.to(case.device, case.dtype).train(case.training)
    finally:
        packed -= unlisted


def named(x: Tensor, state: State, module: nn.Module) -> Tensors:
    return {"x": x, "h0": state[0], "c0": state[1], **dict(module.named_parameters())}


def training_bundle(inputs: list[Any], module: nn.Module, forward: Function) -> ModelDef:
    return ModelDef(inputs, list(module.parameters()), forward, lstm_backward_setup, simple_backward)


def per_layer(state: State) -> list[State]:
    """For the modules of custom_lstms."""
    return [(h.clone(), c.clone()) for h, c in zip(*state, strict=True)]


def pytorch_lstm_creator(dropout: float = 0.0, **keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    x, state = draw_data(case)
    module = draw_module(case, dropout)
    return training_bundle([x, state], module, module)


def lstm_creator(script: bool = True, **keywords: Any) -> ModelDef:
    return _layer_bundle(loops.plain_layer, script, Case.of(**keywords))


def lstm_premul_creator(script: bool = True, **keywords: Any) -> ModelDef:
    return _layer_bundle(loops.premul_layer, script, Case.of(**keywords))


def lstm_premul_bias_creator(script: bool = True, **keywords: Any) -> ModelDef:
    return _layer_bundle(loops.premul_bias_layer, script, Case.of(**keywords))


def lstm_compile_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    return _layer_bundle(loops.layer_of(compiled(lstm_cell, case.device)), False, case)


def lstm_simple_creator(script: bool = True, **keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    if case.numLayers != 1:
        raise Unsupported(f"it has one layer, and numLayers is {case.numLayers}")
    x, state = draw_data(case)
    module = draw_module(case)
    forward = scripted(loops.final_state) if script else loops.final_state
    return training_bundle([x, *flatten_list(per_layer(state)), *module.parameters()], module, forward)


def lstm_multilayer_creator(script: bool = True, **keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    x, state = draw_data(case)
    module = draw_module(case)
    forward = scripted(loops.plain_stack) if script else loops.plain_stack
    return training_bundle([x, state, list(module.parameters())], module, forward)


def _layer_bundle(layer: loops.Layer, script: bool, case: Case) -> ModelDef:
    x, state = draw_data(case)
    module = draw_module(case)
    stack = loops.stack_of(scripted(layer) if script else layer)

    def forward(x: Tensor, state: State, *params: Tensor) -> tuple[Tensor, State]:
        return stack(x, state, list(params))

    return training_bundle([x, state, *module.parameters()], module, with_graph_for(forward) if script else forward)


def _stack_states(tensors: list[Tensor], layers: int) -> list[Tensor]:
    """[first, h, c, h, c, ..., rest] to [first, h, c, rest]."""
    states = tensors[1 : 1 + 2 * layers]
    return [tensors[0], torch.stack(states[0::2]), torch.stack(states[1::2]), *tensors[1 + 2 * layers :]]


PER_LAYER_STATES = Layout(
    tensors=lambda tensors, case: _stack_states(tensors, case.numLayers),
    outputs=lambda out: _stack_states(tensors_in(out), len(out[1])),
)
FINAL_STATE_ONLY = replace(PER_LAYER_STATES, outputs=lambda out: [state[None] for state in out], omits=("y",))
STEPWISE = partial(lstm_reference, form="stepwise")
LIBRARY = partial(lstm_reference, form="library")


def like_cudnn(tensors: Tensors, case: Case) -> Tensors:
    """At small hidden sizes cuDNN's fp32 results are about 1e-5 off, as they would be with approximate activations."""
    coarse = tensors["x"].is_cuda and tensors["x"].dtype == torch.float32
    return LIBRARY(tensors, case, cell=partial(plain_cell, rounded=to_15_bits) if coarse else plain_cell)


FAMILY = Family(
    name="lstm",
    control="cudnn",
    sizes=("seqLength", "numLayers", "inputSize", "hiddenSize", "miniBatch"),
    draw=lambda case: named(*draw_data(case), draw_module(case)),
    reference=lstm_reference,
    yardsticks=(STEPWISE,),
    outputs=("y", "h", "c"),
)

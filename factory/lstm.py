"""The lstm family: torch.nn.LSTM's function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._unsupported import Unsupported
from .._values import parse_bool
from ..cells import lstm_cell
from ..nn import LSTM
from . import _lstm_loops as loops
from ._bundle import ModelDef, flatten_list, lstm_backward_setup, simple_backward, tensors_in
from ._case import Case
from ._cell_layers import LstmStack
from ._compilers import Function, compiled, scripted, with_graph_for
from ._family import Family, Layout, Option, Tensors, Work
from ._lstm_loops import State
from ._regimes import SIZE_REGIMES, TINY, Regime, long_memory, saturated, scaled, tiny
from ._rnn_reference import Forms, lstm_step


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
    x, state, module = draw(case, dropout)
    return x, state, module.all_weights, cast(nn.LSTM, module) if return_module else None


def unprojected_case(**keywords: Any) -> Case:
    """For a creator that has no projection, and must not pass for one that has."""
    case = Case.of(**keywords)
    if case.projection:
        raise Unsupported(f"it has no projection, and proj_size is {case.projection}")
    return case


def one_way_case(**keywords: Any) -> Case:
    """For a creator that has no reverse direction, and must not pass for one that has."""
    case = unprojected_case(**keywords)
    if case.directions != 1:
        raise Unsupported("it has one direction, and bidirectional is true")
    return case


def draw(case: Case, dropout: float = 0.0, kind: type[nn.RNNBase] = nn.LSTM) -> tuple[Tensor, State, nn.RNNBase]:
    return *draw_data(case), draw_module(case, dropout, kind)


def draw_data(case: Case) -> tuple[Tensor, State]:
    case.reseed()
    return draw_input(case), draw_state(case)


def draw_input(case: Case) -> Tensor:
    """[T, B, I]. With `batch_first` it is a view of [B, T, I], as inside a layer that has that flag."""
    x = case.randn(case.seqLength, case.miniBatch, case.inputSize)
    return x.transpose(0, 1).contiguous().transpose(0, 1) if case.options.get("batch_first") else x


def draw_state(case: Case) -> State:
    leading = case.numLayers * case.directions, case.miniBatch
    return case.randn(*leading, case.projection or case.hiddenSize), case.randn(*leading, case.hiddenSize)


def draw_module(case: Case, dropout: float = 0.0, kind: Callable[..., nn.RNNBase] = nn.LSTM) -> nn.RNNBase:
    dropout = dropout if case.numLayers > 1 else 0.0  # nn.LSTM warns that it does nothing there
    sizes = case.inputSize, case.hiddenSize, case.numLayers
    kind = partial(kind, proj_size=case.projection) if case.projection else kind
    module = kind(*sizes, dropout=dropout, bidirectional=case.directions == 2, device="cpu", dtype=torch.float32)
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


def work(case: Case, gates: int = 4, tokens: int | None = None) -> Work:
    tokens, of_h = tokens or case.seqLength * case.miniBatch, case.projection or case.hiddenSize
    width, units = case.directions * of_h, case.directions * case.hiddenSize
    layer_inputs = case.inputSize + (case.numLayers - 1) * width
    weights = units * (gates * (layer_inputs + case.numLayers * of_h) + case.numLayers * case.projection)
    elements = tokens * (case.inputSize + width) + weights
    return Work(tokens, 2 * tokens * weights, elements, 2 * elements)


def regimes(gates: int = 4, bias: str = "bias_ih") -> tuple[Regime, ...]:
    """The gate that keeps the state is the second, in an LSTM and in a GRU."""

    def remembering(tensors: Tensors, case: Case) -> Tensors:
        keeps = torch.arange(gates, device=case.device).repeat_interleave(case.hiddenSize) == 1
        return {name: x + 5 * keeps for name, x in tensors.items() if bias in name}

    # Gates then pass 44, where exp(2x) overflows fp32.
    large = saturated(scaled(64, "x", "c0"))
    return long_memory(remembering), large, tiny(scaled(TINY, "x", "h0", "c0", "bias")), *SIZE_REGIMES


def training_bundle(inputs: list[Any], module: nn.Module, forward: Function) -> ModelDef:
    return ModelDef(inputs, list(module.parameters()), forward, lstm_backward_setup, simple_backward)


def per_layer(state: State) -> list[State]:
    """For the modules of custom_lstms."""
    return [(h.clone(), c.clone()) for h, c in zip(*state, strict=True)]


def pytorch_lstm_creator(dropout: float = 0.0, **keywords: Any) -> ModelDef:
    return _module_bundle(nn.LSTM, dropout, Case.of(**keywords))


def fused_lstm_creator(dropout: float = 0.0, **keywords: Any) -> ModelDef:
    return _module_bundle(LSTM, dropout, Case.of(**keywords))


def recurrent_lstm_creator(**keywords: Any) -> ModelDef:
    case = unprojected_case(**keywords)
    x, state, source = draw(case)
    module = LstmStack([_PlainCell(*weights) for weights in source.all_weights], case.directions)
    return training_bundle([x, state], module, module.train(case.training))


def lstm_creator(script: bool = True, **keywords: Any) -> ModelDef:
    return _layer_bundle(loops.plain_layer, script, unprojected_case(**keywords))


def lstm_premul_creator(script: bool = True, **keywords: Any) -> ModelDef:
    return _layer_bundle(loops.premul_layer, script, unprojected_case(**keywords))


def lstm_premul_bias_creator(script: bool = True, **keywords: Any) -> ModelDef:
    return _layer_bundle(loops.premul_bias_layer, script, unprojected_case(**keywords))


def lstm_compile_creator(**keywords: Any) -> ModelDef:
    case = unprojected_case(**keywords)
    return _layer_bundle(loops.layer_of(compiled(lstm_cell, case.device)), False, case)


def lstm_simple_creator(script: bool = True, **keywords: Any) -> ModelDef:
    case = one_way_case(**keywords)
    if case.numLayers != 1:
        raise Unsupported(f"it has one layer, and numLayers is {case.numLayers}")
    x, state, module = draw(case)
    forward = scripted(loops.final_state) if script else loops.final_state
    return training_bundle([x, *flatten_list(per_layer(state)), *module.parameters()], module, forward)


def lstm_multilayer_creator(script: bool = True, **keywords: Any) -> ModelDef:
    case = unprojected_case(**keywords)
    x, state, module = draw(case)
    forward = scripted(loops.plain_stack) if script else loops.plain_stack
    if case.directions == 2:
        both_ways = partial(forward, directions=2)
        forward = with_graph_for(both_ways) if script else both_ways
    return training_bundle([x, state, list(module.parameters())], module, forward)


class _PlainCell(nn.Module):
    def __init__(self, *weights: Tensor) -> None:
        super().__init__()
        # Copies, since on a GPU they are views of cuDNN's one buffer.
        self.w_ih, self.w_hh, self.b_ih, self.b_hh = (nn.Parameter(x.detach().clone()) for x in weights)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = lstm_cell(x, state, self.w_ih, self.w_hh, self.b_ih, self.b_hh)
        return h, (h, c)


def _module_bundle(kind: type[nn.RNNBase], dropout: float, case: Case) -> ModelDef:
    x, state, module = draw(case, dropout, kind)
    return training_bundle([x, state], module, module)


def _layer_bundle(layer: loops.Layer, script: bool, case: Case) -> ModelDef:
    x, state, module = draw(case)
    stack = loops.stack_of(scripted(layer) if script else layer)

    def forward(x: Tensor, state: State, *params: Tensor) -> tuple[Tensor, State]:
        return stack(x, state, list(params), case.directions)

    return training_bundle([x, state, *module.parameters()], module, with_graph_for(forward) if script else forward)


def _stack_states(tensors: list[Tensor], layers: int) -> list[Tensor]:
    """[first, h, c, h, c, ..., rest] to [first, h, c, rest]."""
    states = tensors[1 : 1 + 2 * layers]
    return [tensors[0], torch.stack(states[0::2]), torch.stack(states[1::2]), *tensors[1 + 2 * layers :]]


def _parse_projection(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("expected a whole number, or 0 for no projection")
    return int(text)


def _objection(case: Case) -> str | None:
    if case.projection >= case.hiddenSize:
        return f"proj_size is {case.projection}; it must be less than hiddenSize, {case.hiddenSize}"
    return None


PER_LAYER_STATES = Layout(
    tensors=lambda tensors, case: _stack_states(tensors, case.numLayers),
    outputs=lambda out: _stack_states(tensors_in(out), len(out[1])),
)
FINAL_STATE_ONLY = replace(PER_LAYER_STATES, outputs=lambda out: [state[None] for state in out], omits=("y",))
FORMS = Forms(lstm_step)

# The other LSTM families derive from this, so that they get no option that their runners lack.
BASE = Family(
    name="lstm",
    control="cudnn",
    sizes=("seqLength", "numLayers", "inputSize", "hiddenSize", "miniBatch"),
    draw=lambda case: named(*draw(case)),
    reference=FORMS.plain,
    yardsticks=(FORMS.stepwise, FORMS.library, FORMS.with_sigmoid_from_tanh),
    may_cast=False,
    time_axes={"x": 0, "y": 0},
    regimes=regimes(),
    work=work,
)
FAMILY = replace(
    BASE,
    options={
        "bidirectional": Option(False, parse_bool),
        "proj_size": Option(0, _parse_projection),
        "batch_first": Option(False, parse_bool),
    },
    objection=_objection,
)

"""The vl_lstm family: an LSTM over sequences of different lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..nn import LSTM
from . import lstm
from ._bundle import ModelDef, simple_backward_setup
from ._case import Case
from ._compilers import scripted, with_graph_for
from ._family import Layout, Tensors
from ._lstm_loops import State, each_sequence
from ._packing import pack, pad


def varlen_lstm_inputs(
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
) -> tuple[list[Tensor], Tensor, State, list[list[nn.Parameter]], nn.LSTM | None]:
    """As `lstm_inputs`, with a list of [Ti, I] for x and the lengths second.

    Lengths run from the keyword `minlen` (30% of `maxlen`) to `maxlen` (seqLength).
    """
    sizes = {"seqLength": seqLength, "numLayers": numLayers, "inputSize": inputSize, "hiddenSize": hiddenSize}
    case = lstm.one_way_case(**sizes, miniBatch=miniBatch, device=device, seed=seed, **keywords)
    sequences, state, module = _draw(case, dropout)
    return sequences, _lengths(sequences), state, module.all_weights, cast(nn.LSTM, module) if return_module else None


def varlen_lstm_backward_setup(forward_output: Sequence[Any], seed: int | None = None) -> tuple[Tensor, Tensor]:
    return simple_backward_setup(pad_sequence(forward_output[0]), seed)


def varlen_pytorch_lstm_creator(**keywords: Any) -> ModelDef:
    return _packed_bundle(nn.LSTM, lstm.one_way_case(**keywords))


def varlen_fused_lstm_creator(**keywords: Any) -> ModelDef:
    return _packed_bundle(LSTM, lstm.one_way_case(**keywords))


def varlen_lstm_creator(script: bool = False, **keywords: Any) -> ModelDef:
    sequences, state, module = _draw(lstm.one_way_case(**keywords))
    loop = scripted(each_sequence) if script else each_sequence

    def forward(sequences: list[Tensor], state: State, *params: Tensor) -> Any:
        return loop(sequences, state, list(params))

    inputs = [sequences, state, *module.parameters()]
    bundle = lstm.training_bundle(inputs, module, with_graph_for(forward) if script else forward)
    return bundle._replace(backward_setup=varlen_lstm_backward_setup)


@dataclass(frozen=True)
class _Packing:
    """A layer between packing and unpacking."""

    layer: nn.RNNBase

    def __call__(self, sequences: list[Tensor], state: State) -> tuple[Tensor, State]:
        packed, places = pack(sequences)
        y, final = self.layer(packed, state)
        return pad(y.data, places, packed.batch_sizes.shape[0], len(sequences)), final

    def backend(self, sequences: list[Tensor], state: State) -> str:
        assert isinstance(self.layer, LSTM)
        return self.layer.backend(pack(sequences)[0], state)


def _packed_bundle(kind: type[nn.RNNBase], case: Case) -> ModelDef:
    sequences, state, module = _draw(case, kind=kind)
    return lstm.training_bundle([sequences, state], module, _Packing(module))


def _draw(case: Case, dropout: float = 0.0, kind: type[nn.RNNBase] = nn.LSTM) -> tuple[list[Tensor], State, nn.RNNBase]:
    sequences = [case.randn(length, case.inputSize) for length in _draw_lengths(case)]
    return sequences, lstm.draw_state(case), lstm.draw_module(case, dropout, kind)


def _draw_lengths(case: Case) -> list[int]:
    case.reseed()
    longest = case.options.get("maxlen", case.seqLength)
    shortest = case.options.get("minlen", -(-3 * longest // 10))
    return torch.randint(shortest, longest + 1, (case.miniBatch,), device="cpu").tolist()


def _lengths(sequences: list[Tensor]) -> Tensor:
    return torch.tensor([len(sequence) for sequence in sequences], device=sequences[0].device)


def _draw_named(case: Case) -> Tensors:
    sequences, state, module = _draw(case)
    return {"lengths": _lengths(sequences), **lstm.named(pad_sequence(sequences), state, module)}


def _pad_inputs(tensors: list[Tensor], case: Case) -> list[Tensor]:
    sequences = tensors[: case.miniBatch]
    return [_lengths(sequences), pad_sequence(sequences), *tensors[case.miniBatch :]]


def _join_outputs(out: Any) -> list[Tensor]:
    ys, (hs, cs) = out
    return [pad_sequence(ys)[:, :, 0], torch.cat(hs, 1), torch.cat(cs, 1)]


def one_at_a_time(tensors: Tensors, case: Case) -> Tensors:
    """The yardstick for a loop over sequences, whose weight gradients are sums of one term for every token."""
    shared = {name: tensor for name, tensor in tensors.items() if name != "lengths"}
    runs = []
    for b, length in enumerate(tensors["lengths"].tolist()):
        own = {name: tensors[name][:, b : b + 1] for name in ("x", "h0", "c0")}
        runs.append(lstm.FORMS.stepwise(shared | own | {"x": own["x"][:length]}, case))
    ys, hs, cs = ([run[name] for run in runs] for name in "yhc")
    return dict(zip("yhc", _join_outputs((ys, (hs, cs))), strict=True))


PADDED_OUTPUT = Layout(tensors=_pad_inputs)
LISTED_OUTPUT = Layout(tensors=_pad_inputs, outputs=_join_outputs)

FAMILY = replace(
    lstm.BASE,
    name="vl_lstm",
    control="vl_cudnn",
    draw=_draw_named,
    yardsticks=(one_at_a_time, lstm.FORMS.library, lstm.FORMS.with_sigmoid_from_tanh),
    work=lambda case: lstm.work(case, tokens=sum(_draw_lengths(case))),
)

"""Every built-in runner, one line each."""

from functools import partial

from ..._values import unknown_name
from ...factory import (
    delta,
    gla,
    gru,
    hgru,
    lstm,
    lstm_dropout,
    lstm_layernorm,
    polynorm,
    relshift,
    resnet,
    scan,
    vl_lstm,
)
from ...factory._case import Case
from ...factory._family import Family, Layout, Reference
from ...factory._rnn_reference import Forms
from .._core import backends
from .._core.contexts import DisableCuDNN
from .._core.runner import RNNRunner


def _on_cudnn(family: Family, forms: Forms) -> partial[RNNRunner]:
    return partial(RNNRunner, family=family, yardsticks=(forms.stepwise, forms.like_cudnn), backend=backends.library)


def _on_our_kernels(family: Family, forms: Forms) -> partial[RNNRunner]:
    def yardsticks_for(backend: str, case: Case) -> tuple[Reference, ...]:
        """They get cuDNN's allowance only in the cases that they hand to PyTorch, which on a GPU calls cuDNN."""
        if backend.startswith("pytorch"):
            return forms.stepwise, forms.like_cudnn
        # A loop adds up the weights' gradients in 16 bits, which over 500 steps would allow a tenth of them.
        return (forms.narrow if case.dtype.itemsize == 2 else forms.stepwise,)

    declared = (forms.library,)
    return partial(RNNRunner, family=family, yardsticks=declared, yardsticks_for=yardsticks_for, backend=backends.layer)


def _unless_recurrent(backend: str, case: Case) -> tuple[Reference, ...]:
    """The delta rule's PyTorch path works in chunks too, whatever the mode."""
    return () if "(recurrent" in backend else delta.FAMILY.yardsticks


_EAGER, _INDUCTOR, _ACCELERATED = map(backends.always, ("eager", "inductor", "accelerated-scan"))
# A family's own yardsticks cover any honest algorithm. Each runner here declares just those of its own.
_lstm = partial(RNNRunner, family=lstm.FAMILY, yardsticks=(lstm.FORMS.stepwise,))
_cudnn, _fused = _on_cudnn(lstm.FAMILY, lstm.FORMS), _on_our_kernels(lstm.FAMILY, lstm.FORMS)
_gru_cudnn, _gru_fused = _on_cudnn(gru.FAMILY, gru.FORMS), _on_our_kernels(gru.FAMILY, gru.FORMS)
_layernorm = partial(RNNRunner, family=lstm_layernorm.FAMILY, layout=lstm.PER_LAYER_STATES)
_vl = partial(RNNRunner, family=vl_lstm.FAMILY, layout=vl_lstm.LISTED_OUTPUT, yardsticks=(vl_lstm.one_at_a_time,))
_hgru = partial(RNNRunner, family=hgru.FAMILY, yardsticks=())
_scan = partial(RNNRunner, family=scan.FAMILY, yardsticks=(), uses_tf32=False)
_gla = partial(RNNRunner, family=gla.FAMILY, yardsticks=(), uses_tf32=False)
_fla = partial(RNNRunner, family=gla.FAMILY, backend=backends.always("flash-linear-attention"))
_delta = partial(RNNRunner, family=delta.FAMILY, yardsticks=(), yardsticks_for=_unless_recurrent)
_polynorm = partial(RNNRunner, family=polynorm.FAMILY, uses_tf32=False)
_relshift = partial(RNNRunner, family=relshift.FAMILY, uses_tf32=False)
_resnet = partial(RNNRunner, family=resnet.FAMILY, unverifiable=resnet.TIMED_ONLY)

_RUNNERS = [
    _cudnn("cudnn", lstm.pytorch_lstm_creator),
    _cudnn("aten", lstm.pytorch_lstm_creator, DisableCuDNN, yardsticks=(lstm.FORMS.stepwise, lstm.FORMS.library)),
    _lstm("py", partial(lstm.lstm_creator, script=False), backend=_EAGER),
    _lstm("jit", lstm.lstm_creator),
    _lstm("jit_premul", lstm.lstm_premul_creator),
    _lstm("jit_premul_bias", lstm.lstm_premul_bias_creator),
    _lstm("jit_simple", lstm.lstm_simple_creator, layout=lstm.FINAL_STATE_ONLY),
    _lstm("jit_multilayer", lstm.lstm_multilayer_creator),
    _lstm("compile", lstm.lstm_compile_creator, backend=_INDUCTOR),
    _fused("fused", lstm.fused_lstm_creator),
    _lstm("recurrent", lstm.recurrent_lstm_creator, backend=backends.recurrent),
    _cudnn("cudnn_dropout", lstm_dropout.pytorch_dropoutlstm_creator, family=lstm_dropout.FAMILY),
    _lstm("jit_dropout", lstm_dropout.dropoutlstm_creator, family=lstm_dropout.FAMILY, layout=lstm.PER_LAYER_STATES),
    _layernorm("py_layernorm", partial(lstm_layernorm.lnlstm_creator, script=False), backend=_EAGER),
    _layernorm("jit_layernorm", lstm_layernorm.lnlstm_creator),
    _layernorm("jit_layernorm_decom", partial(lstm_layernorm.lnlstm_creator, decompose_layernorm=True)),
    _layernorm("fused_layernorm", lstm_layernorm.fused_lnlstm_creator, layout=Layout(), backend=backends.recurrent),
    _layernorm(
        "cudnn_layernorm",
        lstm_layernorm.layernorm_pytorch_lstm_creator,
        backend=backends.library,
        unverifiable="a bound on the cost, not the same function",
    ),
    _cudnn("vl_cudnn", vl_lstm.varlen_pytorch_lstm_creator, family=vl_lstm.FAMILY, layout=vl_lstm.PADDED_OUTPUT),
    _vl("vl_py", vl_lstm.varlen_lstm_creator, backend=_EAGER),
    _vl("vl_jit", partial(vl_lstm.varlen_lstm_creator, script=True)),
    _fused("vl_fused", vl_lstm.varlen_fused_lstm_creator, family=vl_lstm.FAMILY, layout=vl_lstm.PADDED_OUTPUT),
    _gru_cudnn("gru_cudnn", gru.pytorch_gru_creator),
    RNNRunner("gru_jit", gru.gru_creator, family=gru.FAMILY, yardsticks=(gru.FORMS.stepwise,)),
    _gru_fused("gru_fused", gru.fused_gru_creator),
    _hgru("hgru_naive", hgru.hgru_naive_creator, backend=_EAGER),
    _hgru("hgru_jit", hgru.hgru_jit_creator),
    _hgru("hgru_compile", hgru.hgru_compile_creator, backend=backends.inductor_and_scan),
    _hgru("hgru", hgru.hgru_creator, backend=backends.layer),
    _hgru("hgru_accelerated", hgru.hgru_accelerated_creator, backend=_ACCELERATED),
    _scan("scan_naive", scan.scan_naive_creator, backend=_EAGER),
    _scan("scan", scan.scan_creator, backend=backends.scan),
    _scan("scan_accelerated", scan.scan_accelerated_creator, layout=scan.TIME_LAST, backend=_ACCELERATED),
    _gla("gla_naive", gla.gla_naive_creator, backend=_EAGER),
    _gla("gla_recurrent", gla.gla_recurrent_creator, backend=partial(backends.gla, mode="recurrent")),
    _gla("gla_chunk", gla.gla_chunk_creator, backend=partial(backends.gla, mode="chunk"), uses_tf32=True),
    _gla("gla", gla.gla_creator, backend=backends.gla, uses_tf32=True),
    _fla("gla_fla", gla.gla_fla_creator),
    _fla("gla_fla_recurrent", gla.gla_fla_recurrent_creator, uses_tf32=False),
    _delta("delta_naive", delta.delta_naive_creator, backend=_EAGER, yardsticks_for=None, uses_tf32=False),
    _delta(
        "delta_recurrent",
        delta.delta_recurrent_creator,
        backend=partial(backends.delta, mode="recurrent"),
        uses_tf32=False,
    ),
    _delta("delta_chunk", delta.delta_chunk_creator, backend=partial(backends.delta, mode="chunk")),
    _delta("delta", delta.delta_creator, backend=backends.delta),
    _fla("delta_fla", delta.delta_fla_creator, delta.running_fla, family=delta.FAMILY, note=delta.fla_note),
    RNNRunner(
        "delta_cudnn",
        delta.delta_cudnn_creator,
        delta.running_cudnn,
        family=delta.FAMILY,
        backend=backends.always("cudnn-frontend"),
        objection=delta.cudnn_objection,
    ),
    _polynorm("polynorm_torch", polynorm.polynorm_torch_creator, backend=_EAGER),
    _polynorm("polynorm_compile", polynorm.polynorm_compile_creator, backend=_INDUCTOR),
    _polynorm("polynorm", polynorm.polynorm_creator, backend=backends.layer),
    _polynorm(
        "polynorm_liger",
        polynorm.polynorm_liger_creator,
        layout=polynorm.SCALAR_BIAS,
        backend=backends.always("liger-kernel"),
    ),
    _relshift("relshift_torch", relshift.relshift_torch_creator, backend=_EAGER),
    _relshift("relshift", relshift.relshift_creator, backend=backends.relative_shift),
    _resnet("resnet18", resnet.torchvision_creator("resnet18", jit=False), backend=_EAGER),
    _resnet("resnet50", resnet.torchvision_creator("resnet50", jit=False), backend=_EAGER),
    _resnet("resnet18_jit", resnet.torchvision_creator("resnet18", jit=True)),
    _resnet("resnet50_jit", resnet.torchvision_creator("resnet50", jit=True)),
]

BUILT_IN = {runner.name: runner for runner in _RUNNERS}
# The first release lacked these names, so a user's runner may have one, and then replaces ours.
REPLACEABLE = frozenset({"recurrent", "fused_layernorm", *(one.name for one in _RUNNERS if one.family is delta.FAMILY)})
nn_runners: dict[str, RNNRunner] = dict(BUILT_IN)


def register(*runners: RNNRunner) -> None:
    """Makes runners, and with them their families, known by name."""
    for runner in runners:
        if not isinstance(runner, RNNRunner):
            raise TypeError(f"register takes RNNRunners, got {type(runner).__name__}")
        if runner.name in BUILT_IN.keys() - REPLACEABLE:
            raise ValueError(f"{runner.name!r} is the name of a built-in runner")
    nn_runners.update({runner.name: runner for runner in runners})


def gives_way(runner: RNNRunner) -> bool:
    return runner.name in REPLACEABLE and runner is BUILT_IN[runner.name]


class UnknownName(KeyError, ValueError):
    __str__ = ValueError.__str__  # without a KeyError's quotes


def get_nn_runners(*names: str) -> list[RNNRunner]:
    for name in names:
        if name not in nn_runners:
            raise UnknownName(unknown_name("runner", name, nn_runners))
    return [nn_runners[name] for name in names]

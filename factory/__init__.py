"""Creators: each draws its family's seeded tensors and returns one implementation as a `ModelDef`.

They take the keywords seqLength, numLayers, inputSize, hiddenSize, miniBatch, numHeads, device, dtype and seed,
and their family's options. They ignore any others.
"""

from ._bundle import ModelDef, flatten_list, lstm_backward_setup, simple_backward, simple_backward_setup
from ._case import Case
from ._family import Family, Layout, Option
from ._regimes import Regime
from .gla import (
    gla_chunk_creator,
    gla_creator,
    gla_fla_creator,
    gla_fla_recurrent_creator,
    gla_naive_creator,
    gla_recurrent_creator,
)
from .gru import fused_gru_creator, gru_creator, pytorch_gru_creator
from .hgru import hgru_accelerated_creator, hgru_compile_creator, hgru_creator, hgru_jit_creator, hgru_naive_creator
from .lstm import (
    fused_lstm_creator,
    lstm_compile_creator,
    lstm_creator,
    lstm_inputs,
    lstm_multilayer_creator,
    lstm_premul_bias_creator,
    lstm_premul_creator,
    lstm_simple_creator,
    pytorch_lstm_creator,
)
from .lstm_dropout import dropoutlstm_creator, pytorch_dropoutlstm_creator
from .lstm_layernorm import layernorm_pytorch_lstm_creator, lnlstm_creator
from .polynorm import polynorm_compile_creator, polynorm_creator, polynorm_liger_creator, polynorm_torch_creator
from .relshift import relshift_creator, relshift_torch_creator
from .resnet import imagenet_cnn_creator
from .scan import scan_accelerated_creator, scan_creator, scan_naive_creator
from .vl_lstm import (
    varlen_fused_lstm_creator,
    varlen_lstm_backward_setup,
    varlen_lstm_creator,
    varlen_lstm_inputs,
    varlen_pytorch_lstm_creator,
)

__all__ = [
    "Case",
    "Family",
    "Layout",
    "ModelDef",
    "Option",
    "Regime",
    "dropoutlstm_creator",
    "flatten_list",
    "fused_gru_creator",
    "fused_lstm_creator",
    "gla_chunk_creator",
    "gla_creator",
    "gla_fla_creator",
    "gla_fla_recurrent_creator",
    "gla_naive_creator",
    "gla_recurrent_creator",
    "gru_creator",
    "hgru_accelerated_creator",
    "hgru_compile_creator",
    "hgru_creator",
    "hgru_jit_creator",
    "hgru_naive_creator",
    "imagenet_cnn_creator",
    "layernorm_pytorch_lstm_creator",
    "lnlstm_creator",
    "lstm_backward_setup",
    "lstm_compile_creator",
    "lstm_creator",
    "lstm_inputs",
    "lstm_multilayer_creator",
    "lstm_premul_bias_creator",
    "lstm_premul_creator",
    "lstm_simple_creator",
    "polynorm_compile_creator",
    "polynorm_creator",
    "polynorm_liger_creator",
    "polynorm_torch_creator",
    "pytorch_dropoutlstm_creator",
    "pytorch_gru_creator",
    "pytorch_lstm_creator",
    "relshift_creator",
    "relshift_torch_creator",
    "scan_accelerated_creator",
    "scan_creator",
    "scan_naive_creator",
    "simple_backward",
    "simple_backward_setup",
    "varlen_fused_lstm_creator",
    "varlen_lstm_backward_setup",
    "varlen_lstm_creator",
    "varlen_lstm_inputs",
    "varlen_pytorch_lstm_creator",
]

"""Creators: each draws its family's seeded tensors and returns one implementation as a `ModelDef`.

They take the keywords seqLength, numLayers, inputSize, hiddenSize, miniBatch, numHeads, device, dtype and seed,
and their family's options. They ignore any others.
"""

from ._bundle import ModelDef as ModelDef
from ._bundle import flatten_list as flatten_list
from ._bundle import lstm_backward_setup as lstm_backward_setup
from ._bundle import simple_backward as simple_backward
from ._bundle import simple_backward_setup as simple_backward_setup
from ._case import Case as Case
from ._family import Family as Family
from ._family import Layout as Layout
from ._family import Option as Option
from ._regimes import Regime as Regime
from .delta import delta_chunk_creator as delta_chunk_creator
from .delta import delta_creator as delta_creator
from .delta import delta_cudnn_creator as delta_cudnn_creator
from .delta import delta_fla_creator as delta_fla_creator
from .delta import delta_naive_creator as delta_naive_creator
from .delta import delta_recurrent_creator as delta_recurrent_creator
from .gla import gla_chunk_creator as gla_chunk_creator
from .gla import gla_creator as gla_creator
from .gla import gla_fla_creator as gla_fla_creator
from .gla import gla_fla_recurrent_creator as gla_fla_recurrent_creator
from .gla import gla_naive_creator as gla_naive_creator
from .gla import gla_recurrent_creator as gla_recurrent_creator
from .gru import fused_gru_creator as fused_gru_creator
from .gru import gru_creator as gru_creator
from .gru import pytorch_gru_creator as pytorch_gru_creator
from .hgru import hgru_accelerated_creator as hgru_accelerated_creator
from .hgru import hgru_compile_creator as hgru_compile_creator
from .hgru import hgru_creator as hgru_creator
from .hgru import hgru_jit_creator as hgru_jit_creator
from .hgru import hgru_naive_creator as hgru_naive_creator
from .lstm import fused_lstm_creator as fused_lstm_creator
from .lstm import lstm_compile_creator as lstm_compile_creator
from .lstm import lstm_creator as lstm_creator
from .lstm import lstm_inputs as lstm_inputs
from .lstm import lstm_multilayer_creator as lstm_multilayer_creator
from .lstm import lstm_premul_bias_creator as lstm_premul_bias_creator
from .lstm import lstm_premul_creator as lstm_premul_creator
from .lstm import lstm_simple_creator as lstm_simple_creator
from .lstm import pytorch_lstm_creator as pytorch_lstm_creator
from .lstm import recurrent_lstm_creator as recurrent_lstm_creator
from .lstm_dropout import dropoutlstm_creator as dropoutlstm_creator
from .lstm_dropout import pytorch_dropoutlstm_creator as pytorch_dropoutlstm_creator
from .lstm_layernorm import fused_lnlstm_creator as fused_lnlstm_creator
from .lstm_layernorm import layernorm_pytorch_lstm_creator as layernorm_pytorch_lstm_creator
from .lstm_layernorm import lnlstm_creator as lnlstm_creator
from .polynorm import polynorm_compile_creator as polynorm_compile_creator
from .polynorm import polynorm_creator as polynorm_creator
from .polynorm import polynorm_liger_creator as polynorm_liger_creator
from .polynorm import polynorm_torch_creator as polynorm_torch_creator
from .relshift import relshift_creator as relshift_creator
from .relshift import relshift_torch_creator as relshift_torch_creator
from .resnet import imagenet_cnn_creator as imagenet_cnn_creator
from .scan import scan_accelerated_creator as scan_accelerated_creator
from .scan import scan_creator as scan_creator
from .scan import scan_naive_creator as scan_naive_creator
from .vl_lstm import varlen_fused_lstm_creator as varlen_fused_lstm_creator
from .vl_lstm import varlen_lstm_backward_setup as varlen_lstm_backward_setup
from .vl_lstm import varlen_lstm_creator as varlen_lstm_creator
from .vl_lstm import varlen_lstm_inputs as varlen_lstm_inputs
from .vl_lstm import varlen_pytorch_lstm_creator as varlen_pytorch_lstm_creator

__all__ = sorted(name for name, value in globals().items() if callable(value) and not name.startswith("_"))

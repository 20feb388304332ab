"""Layers to put in models."""

from ._convert import convert, revert
from ._describe import describe
from ._hgru import BiHgru1d, Hgru1d, HgruReal1d
from ._poly_norm import PolyNorm
from ._recurrent import Recurrent
from ._rnn import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BiHgru1d",
    "Hgru1d",
    "HgruReal1d",
    "PolyNorm",
    "Recurrent",
    "convert",
    "describe",
    "revert",
]

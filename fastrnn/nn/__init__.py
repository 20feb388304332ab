"""Layers to put in models."""

from ._hgru import BiHgru1d, Hgru1d, HgruReal1d

__all__ = ["BiHgru1d", "Hgru1d", "HgruReal1d"]

"""The gradients of x and of the weights in tf32, from a dz in fp16 with a scale for each token."""

import torch
from torch import Tensor

from ..._runtime import cublas
from ..._runtime.triton_launch import Launch
from ..passes import Weights
from ..products import Operands
from ..staged import dz_rows
from ..tiling import divide_up
from . import gradient_kernels as kernels
from .staging import Transposing, as_it_lies, padded

_ROWS, _COLUMNS, _MOST_SPANS = 32, 64, 64


class ScaledGradients:
    def __init__(self, of: Operands) -> None:
        (_, _, hidden), tokens, self._of = of.problem, of.tokens, of
        rows, dz_width, self._x_width = dz_rows(tokens), padded(4 * hidden), padded(of.inputs)
        self._factors = {}
        for wants_dw, inputs, units in (True, of.inputs, hidden), (False, 0, 0):  # The biases need only the ones.
            width, span = padded(inputs) + padded(units + 1), divide_up(tokens, _ROWS * _MOST_SPANS) * _ROWS
            spans = divide_up(tokens, span)
            blocks = divide_up(padded(inputs), _COLUMNS) + divide_up(padded(units + 1), _COLUMNS)
            sizes = inputs, units, of.width + hidden, of.row, padded(inputs), width, _ROWS, _COLUMNS, _MOST_SPANS
            stage = Launch(kernels.stage_factors, of.directions * spans * blocks, 1, tokens, rows, span, spans, *sizes)
            multiply = cublas.Product("fp16 to fp32", "TN", (dz_width, width, tokens), (dz_width, width, width))
            parts = of.problem.gates, inputs, hidden, padded(inputs), width, padded(inputs) + units, 512
            cuts = [Launch(kernels.cut_weights, of.width, way, *parts) for way in range(of.directions)]
            self._factors[wants_dw] = width, spans, stage, multiply, cuts

        self._w_ih = Transposing(of.problem, of.width, of.inputs, of.directions)
        _, height, depth = self._w_ih.shape
        batch = of.directions, rows * dz_width, height * depth, tokens * height
        self._multiply = cublas.Product("fp16 to fp32", "NT", (tokens, height, depth), (dz_width, depth, height), batch)
        programs = divide_up(tokens, _ROWS) * divide_up(of.inputs, _COLUMNS)
        self._join = Launch(
            kernels.join_directions, programs, tokens, rows, of.directions, of.inputs, height, _ROWS, _COLUMNS
        )

    def __call__(
        self, x: Tensor, weights: Weights, rows: Tensor, dz: Tensor, dz_scales: Tensor, wants_dx: bool, wants_dw: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """As ..passes.Gradients."""
        found = [[x.new_empty(weight.shape) for weight in own] for own in weights]
        if wants_dw or len(weights[0]) > 2:
            self._weights(x, rows, dz, dz_scales, found, wants_dw)
        dx = x.new_empty(x.shape)
        if wants_dx:
            w_ih, w_scales = self._w_ih([own[0] for own in weights])
            products = x.new_empty(self._of.directions, self._of.tokens, self._x_width)
            self._multiply(dz.data_ptr(), w_ih.data_ptr(), products.data_ptr())
            self._join(products, dz_scales, w_scales, dx)
        return dx, [gradient for own in found for gradient in own]

    def _weights(
        self, x: Tensor, rows: Tensor, dz: Tensor, dz_scales: Tensor, found: list[list[Tensor]], wants_dw: bool
    ) -> None:
        (width, spans, stage, multiply, cuts), directions = self._factors[wants_dw], self._of.directions
        largest, scales = x.new_empty(directions, spans, width), x.new_empty(directions, width)
        factors = x.new_empty(directions, self._of.tokens, width, dtype=torch.float16)
        x, batch = as_it_lies(x) if wants_dw else (x, 1)
        stage.steps([batch], x, rows, dz_scales, largest, None, None)
        stage.steps([batch], x, rows, dz_scales, largest, factors, scales)
        product = x.new_empty(dz.shape[2], width)
        for own_dz, own_factors, cut, own in zip(dz, factors, cuts, found, strict=True):
            multiply(own_dz.data_ptr(), own_factors.data_ptr(), product.data_ptr())
            cut(product, scales, *(own[:2] if wants_dw else (None, None)), *(*own[2:], None, None)[:2])

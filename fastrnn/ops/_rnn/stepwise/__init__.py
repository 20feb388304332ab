"""A launch for each step, with the products and the cell in one Triton kernel. For wide batches, and for a single step.

Wide batches fill the GPU at every step, and tiles of 64 sequences or more get Hopper's wide tensor-core instructions.
A single step would gain nothing from holding W_hh on chip. What is saved is as cells.cuh describes it.
"""

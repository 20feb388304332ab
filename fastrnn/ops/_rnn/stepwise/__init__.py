"""A launch or two for each step. For wide batches, and for a single step.

Wide batches fill the GPU at every step, and tiles of 64 sequences or more get Hopper's wide tensor-core instructions.
A single step would gain nothing from holding W_hh on chip. What is saved is as cells.cuh describes it.

Such products wait for L2, so tf32 runs as fp16 of half the size, with a scale for each row of each operand. Forward is
one kernel. Backward's scale depends on the whole of a sequence's gradient, so cuBLAS multiplies in between.
"""

"""Persistent kernels, generated for any core: core → schedule → tiling → source → launch.

A thread owns a unit of a sequence, with all its gates and states, and a head's units are dealt to a team of blocks.
While messages are under way, threads store the last step's results and do the next step's work that needs no state.
The exchange, the weights' layout and the arithmetic of products are shared with the plain layers' own kernels.
The pieces that they are made of are in cuda/generated.
"""

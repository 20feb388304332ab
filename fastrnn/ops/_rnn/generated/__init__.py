"""Persistent kernels, generated for any core: core → schedule → tiling → source → launch.

The pieces that they are made of are in cuda/generated.
"""

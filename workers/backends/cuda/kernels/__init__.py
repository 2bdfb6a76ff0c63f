"""Triton kernels, each beside the function that launches it. They compute in float32, whatever they load and store.

Every size that varies between steps is read from a tensor or is the grid's, so no step waits for a compilation.
"""

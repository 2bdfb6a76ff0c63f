"""Triton kernels, each beside the function that launches it. They compute in float32, whatever they load and store.

No step waits for a compilation: none is specialised on a count of tokens, and loading runs each number of splits.
"""

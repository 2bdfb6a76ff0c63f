"""Our decoder on our Numba kernels."""

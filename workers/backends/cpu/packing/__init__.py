"""Weights, rearranged once at load into the formats that the kernels read."""

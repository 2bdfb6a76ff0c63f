"""The decoder on NVIDIA GPUs: Triton kernels, cuBLAS and CUDA graphs."""

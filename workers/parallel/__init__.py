"""Tensor parallelism: several processes that each hold a part of one model."""

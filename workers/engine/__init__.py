"""Scheduling and cache accounting. The engine handles ids; runners handle tensors."""

"""Checkpoints, and the decoder that every device shares."""

"""The models of mlx-lm, for Apple silicon."""

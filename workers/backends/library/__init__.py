"""Running a model of another library's under our engine: what the `mlx` and `transformers` backends share."""

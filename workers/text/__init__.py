"""Text to token ids and back, once for every runner."""

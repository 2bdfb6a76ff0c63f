"""Guessing a sequence's next tokens, so that one step can check several.

A guess never decides a token. Each is still drawn from the model's own logits, by the request's seed and the
position; a guess that equals the draw has only saved the step that would have computed the next logits.
"""

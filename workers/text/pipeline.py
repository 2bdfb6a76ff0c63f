from common.generation import Delta, Finish, FinishReason, Progress, Sampling
from workers.text.detokenizer import Detokenizer, TokenBytes
from workers.text.stops import StopMatcher


class TextPipeline:
    """One choice's tokens, as the deltas that its caller sees.

    Its state follows from the tokens alone. To resume another worker's reply it replays them, which restores
    a half-matched stop string or half a character, and skips the text that the caller already has.
    """

    def __init__(self, token_bytes: TokenBytes, sampling: Sampling, prompt_tokens: int, progress: Progress) -> None:
        self._detokenizer = Detokenizer(token_bytes)
        self._stops = StopMatcher(sampling.stop)
        self._stop_token_ids = sampling.stop_token_ids
        self._prompt_tokens = prompt_tokens
        self._tokens = len(progress.token_ids)
        self._owed = "".join(map(self._text_of, progress.token_ids))[progress.characters :]

    def push(self, token_ids: list[int], reason: FinishReason | None, cached_tokens: int = 0) -> Delta:
        """`reason` is the engine's, for the last of `token_ids`. A stop string may end the reply sooner."""
        text, self._owed, used = self._owed, "", 0
        while used < len(token_ids) and not self._stops.stopped:
            text += self._text_of(token_ids[used])
            used += 1
        self._tokens += used
        if self._stops.stopped:
            reason = "stop"
        if reason is None:
            return Delta(text, token_ids)
        finish = Finish(reason, self._prompt_tokens, self._tokens, cached_tokens)
        return Delta(text + self._stops.flush(), token_ids[:used], finish)

    def _text_of(self, token_id: int) -> str:
        return "" if token_id in self._stop_token_ids else self._stops.push(self._detokenizer.push(token_id))

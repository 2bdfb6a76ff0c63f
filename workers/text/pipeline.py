from collections.abc import Iterable

from common.generation import Delta, Finish, FinishReason, Progress, Sampling, Scored
from workers.engine.sequence import Logprobs
from workers.text.detokenizer import Detokenizer, TokenBytes
from workers.text.stops import StopMatcher


class TextPipeline:
    """One choice's tokens, as the deltas that its caller sees.

    Its state follows from the tokens alone. To resume another worker's reply it replays them, which restores
    a half-matched stop string or half a character, and skips the text that the caller already has.
    """

    def __init__(self, token_bytes: TokenBytes, sampling: Sampling, prompt_tokens: int, progress: Progress) -> None:
        self._token_bytes = token_bytes
        self._spells_ids = sampling.logprob_ids
        self._detokenizer = Detokenizer(token_bytes)
        self._stops = StopMatcher(sampling.stop)
        self._stop_token_ids = sampling.stop_token_ids
        self._prompt_tokens = prompt_tokens
        self._tokens = len(progress.token_ids)
        self._owed = "".join(map(self._text_of, progress.token_ids))[progress.characters :]

    def echo(self, prompt: list[int], logprobs: list[Logprobs] | None) -> Delta:
        text = b"".join(map(self._token_bytes.spelled, prompt)).decode(errors="replace")
        if logprobs is None:
            return Delta(text, is_echo=True)
        first = Scored(self._spelled(prompt[0]), None)
        return Delta(text, logprobs=(first, *map(self._scored, prompt[1:], logprobs)), is_echo=True)

    def push(
        self,
        token_ids: list[int],
        reason: FinishReason | None,
        cached_tokens: int = 0,
        logprobs: Iterable[Logprobs] = (),
    ) -> Delta:
        """`reason` is the engine's, for the last of `token_ids`. A stop string may end the reply sooner."""
        text, self._owed, used = self._owed, "", 0
        while used < len(token_ids) and not self._stops.stopped:
            text += self._text_of(token_ids[used])
            used += 1
        self._tokens += used
        if self._stops.stopped:
            reason = "stop"
        scored = tuple(map(self._scored, token_ids[:used], logprobs))
        if reason is None:
            return Delta(text, token_ids, None, scored)
        finish = Finish(reason, self._prompt_tokens, self._tokens, cached_tokens)
        return Delta(text + self._stops.flush(), token_ids[:used], finish, scored)

    def _scored(self, token_id: int, logprobs: Logprobs) -> Scored:
        top = tuple((self._spelled(id), logprob) for id, logprob in logprobs.top)
        return Scored(self._spelled(token_id), logprobs.chosen, top)

    def _spelled(self, token_id: int) -> bytes:
        return b"token_id:%d" % token_id if self._spells_ids else self._token_bytes.spelled(token_id)

    def _text_of(self, token_id: int) -> str:
        return "" if token_id in self._stop_token_ids else self._stops.push(self._detokenizer.push(token_id))

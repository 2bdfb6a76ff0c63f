"""A job's events, written as OpenAI's chat and text completions."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from common.errors import Problem
from common.generation import Finish
from common.web import error_body
from gateway.job import Job, Update

Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


def _choice(index: int, content: Json, finish: Finish | None = None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish.reason if finish else None}


class OpenAIDialect(ABC):
    stream_type = "text/event-stream; charset=utf-8"
    keep_alive = b": keep-alive\n\n"

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, *, include_usage: bool) -> None:
        self._job = job
        self._include_usage = include_usage
        request = job.request
        self._envelope = {"id": f"{self.id_prefix}-{request.id}", "created": int(time.time()), "model": request.model}

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, update: Update) -> list[Json]:
        """One chunk is sent for each."""

    def whole(self, updates: list[Update]) -> Json:
        choices = [_choice(index, self._whole_content(text), end) for index, text, end in updates]
        return self._envelope | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            "muster": self._provenance(),
        }

    def events(self, updates: list[Update]) -> bytes:
        head = self._envelope | {"object": self.chunk_object} | ({"usage": None} if self._include_usage else {})
        chunks = [head | {"choices": [choice]} for update in updates for choice in self._chunk_choices(update)]
        if self._job.open_choices or self._job.problem:
            return b"".join(map(_event, chunks))
        if self._include_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        chunks[-1]["muster"] = self._provenance()
        return b"".join(map(_event, chunks)) + _DONE

    def error_event(self, problem: Problem) -> bytes:
        return _event(error_body(problem))

    def _usage(self) -> Json:
        usage = self._job.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _provenance(self) -> Json:
        workers = self._job.served_by
        return {"worker": workers[-1].name, "backend": workers[-1].backend, "moves": len(workers) - 1}


class ChatDialect(OpenAIDialect):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, job: Job, *, include_usage: bool) -> None:
        super().__init__(job, include_usage=include_usage)
        self._introduced: set[int] = set()

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_choices(self, update: Update) -> list[Json]:
        index, text, finish = update
        choices = []
        if index not in self._introduced:
            self._introduced.add(index)
            choices.append(_choice(index, {"delta": {"role": "assistant", "content": ""}}))
        if text:
            choices.append(_choice(index, {"delta": {"content": text}}))
        if finish:
            choices.append(_choice(index, {"delta": {}}, finish))
        return choices


class CompletionDialect(OpenAIDialect):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_choices(self, update: Update) -> list[Json]:
        return [_choice(update.choice, {"text": update.text}, update.finish)]

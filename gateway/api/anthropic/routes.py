from fastapi import APIRouter, Request, Response

from common.tokenizing import Count
from gateway.api.anthropic.replies import AnthropicDialect
from gateway.api.anthropic.requests import CountBody, MessagesBody
from gateway.api.fields import Json
from gateway.api.intake import Intake
from gateway.job import QueryJob


def anthropic_routes(intake: Intake) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages")
    async def messages(http: Request) -> Response:
        call = await intake.read(http, MessagesBody)
        dialect = AnthropicDialect(job := call.generation(), hides_reasoning=call.body.hides_reasoning)
        return intake.generate(call, job, dialect, streams=bool(call.body.stream))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(http: Request) -> Response:
        return intake.answer(await intake.read(http, CountBody), _count)

    return router


def _count(job: QueryJob) -> Json:
    assert isinstance(job.result, Count)
    return {"input_tokens": job.result.tokens}

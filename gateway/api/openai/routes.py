from fastapi import APIRouter, Request, Response

from common.web import json_response
from gateway.api.body import parse_body
from gateway.api.openai.replies import ChatDialect, CompletionDialect, Json, OpenAIDialect
from gateway.api.openai.requests import ChatBody, CompletionBody
from gateway.api.reply import Reply
from gateway.dispatcher import Dispatcher
from gateway.fleet import Model
from gateway.job import Job


def openai_routes(dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def generate(http: Request, shape: type[ChatBody | CompletionBody], dialect: type[OpenAIDialect]) -> Reply:
        (body, request), size = await parse_body(
            http, shape, lambda body: (body, body.translate(http.state.request_id))
        )
        job = Job(request, size)
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return Reply(dispatcher, job, dialect(job, include_usage=include_usage), stream=bool(body.stream))

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await generate(http, ChatBody, ChatDialect)

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        return await generate(http, CompletionBody, CompletionDialect)

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(_describe, dispatcher.fleet.models.values()))})

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name not in dispatcher.fleet.models:
            raise dispatcher.unknown_model(name)
        return json_response(_describe(dispatcher.fleet.models[name]))

    return router


def _describe(model: Model) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "muster",
        "context_length": model.context_length,
        "max_model_len": model.context_length,  # vLLM's name, which many clients read
    }

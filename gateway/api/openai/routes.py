import asyncio

from fastapi import APIRouter, Request, Response

from common.generation import Request as Generation
from common.web import json_response
from gateway.admission import unknown_model
from gateway.api.body import parse_body
from gateway.api.images import ImageLink, ImageSource
from gateway.api.openai.encoding import EmbeddingBody, RerankBody
from gateway.api.openai.replies import ChatDialect, CompletionDialect, Json, OpenAIDialect
from gateway.api.openai.requests import ChatBody, CompletionBody
from gateway.api.reply import StreamedReply, WholeReply
from gateway.dispatcher import Dispatcher
from gateway.fleet import Model
from gateway.generation_job import GenerationJob
from gateway.job import EncodingJob
from gateway.prefixes import Footprint, footprint_of


def openai_routes(dispatcher: Dispatcher, images: ImageSource) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def generate(http: Request, shape: type[ChatBody | CompletionBody], kind: type[OpenAIDialect]) -> Response:
        links: list[ImageLink] = []

        def translate(body: ChatBody | CompletionBody) -> tuple[ChatBody | CompletionBody, Generation, Footprint]:
            return body, (request := body.translate(http.state.request_id, links)), footprint_of(request)

        (body, request, footprint), size = await parse_body(http, shape, translate)
        if links:
            request, image_bytes = await images.attach(request, links)
            size, footprint = max(size, image_bytes), await asyncio.to_thread(footprint_of, request)
        job = GenerationJob(request, size, footprint)
        dialect = kind(job, include_usage=bool(body.stream_options and body.stream_options.include_usage))
        return StreamedReply(dispatcher, job, dialect) if body.stream else WholeReply(dispatcher, job, dialect.whole)

    async def encode(http: Request, shape: type[EmbeddingBody | RerankBody]) -> Response:
        (body, request), size = await parse_body(
            http, shape, lambda body: (body, body.translate(http.state.request_id))
        )
        job = EncodingJob(request, size, footprint_of(request))
        return WholeReply(dispatcher, job, lambda: body.reply(job))

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await generate(http, ChatBody, ChatDialect)

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        return await generate(http, CompletionBody, CompletionDialect)

    @router.post("/embeddings")
    async def embeddings(http: Request) -> Response:
        return await encode(http, EmbeddingBody)

    @router.post("/rerank")
    async def rerank(http: Request) -> Response:
        return await encode(http, RerankBody)

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(_describe, dispatcher.fleet.models.values()))})

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name not in dispatcher.fleet.models:
            raise unknown_model(dispatcher.fleet, name)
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

"""A simulated engine as a server of OpenAI's API, with the pages from which routers read a server's load."""

import json
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Any

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from simulated.engine import Engine, Machine, Stream, reply_to

MODEL = "simulated"


class Server:
    def __init__(self, machine: Machine) -> None:
        self._engine = Engine(machine)

    async def serve(self, listener: socket.socket) -> None:
        options: dict[str, Any] = {"lifespan": "off", "log_level": "error", "timeout_keep_alive": 600, "ws": "none"}
        server = uvicorn.Server(uvicorn.Config(self, interface="asgi3", **options))
        server.capture_signals = nullcontext
        await server.serve([listener])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if request.url.path == "/v1/chat/completions":
            response: Response = StreamingResponse(self._events(await request.json()), media_type="text/event-stream")
        else:
            response = self._page(request.url.path)
        await response(scope, receive, send)

    async def _events(self, body: dict[str, Any]) -> AsyncIterator[str]:
        texts = [message["content"] for message in body["messages"]]
        stream = Stream(" ".join(texts).split(), reply_to(texts[-1])[: body.get("max_tokens")])

        def event(**fields: Any) -> str:
            head = {"id": "0", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
            return f"data: {json.dumps(head | fields)}\n\n"

        async for piece in self._engine.generate(stream):
            yield event(choices=[{"index": 0, "delta": {"content": " ".join(piece) + " "}, "finish_reason": None}])
        usage = {
            "prompt_tokens": len(stream.prompt),
            "completion_tokens": len(stream.reply),
            "total_tokens": len(stream.prompt) + len(stream.reply),
            "prompt_tokens_details": {"cached_tokens": stream.cached},
        }
        yield event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}], usage=usage) + "data: [DONE]\n\n"

    def _page(self, path: str) -> Response:
        engine, machine = self._engine, self._engine.machine
        running, waiting = len(engine.running), len(engine.waiting)
        used, queued = (sum(len(s.prompt) + s.made for s in streams) for streams in (engine.running, engine.waiting))
        match path.replace("/get_", "/"):
            case "/health" | "/health_generate":
                return PlainTextResponse("")
            case "/v1/models":
                return JSONResponse(
                    {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "sglang"}]}
                )
            case "/server_info" | "/model_info":
                about = {"model_path": MODEL, "served_model_name": MODEL, "dp_size": 1, "tp_size": 1}
                return JSONResponse(about | {"is_generation": True, "max_running_requests": machine.slots})
            case "/load":
                load = {"num_reqs": running + waiting, "num_waiting_reqs": waiting, "num_tokens": used + queued}
                return JSONResponse([{"dp_rank": 0, **load}])
            case "/v1/loads" | "/loads":
                load = {"num_running_reqs": running, "num_waiting_reqs": waiting, "num_total_reqs": running + waiting}
                load |= {"num_used_tokens": used, "num_total_tokens": used + queued, "token_usage": used / 50_000}
                load |= {"num_waiting_uncached_tokens": queued, "max_total_num_tokens": machine.cache_tokens}
                loads = [{"dp_rank": 0, "max_running_requests": machine.slots, **load}]
                return JSONResponse({"dp_rank_count": 1, "loads": loads, "aggregate": {"total_tokens": used + queued}})
            case "/metrics":
                return PlainTextResponse(f"vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\n")
        print(f"A router asked for {path}, which is not simulated.", file=sys.stderr)
        return PlainTextResponse("", 404)

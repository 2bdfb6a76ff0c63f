"""Asks the reference, then each worker in turn."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx
import msgspec

from muster.cli.verify.cases import REPLY_TOKENS, Reference, ReferenceRequest, Written
from muster.cli.verify.checks import Checker, Finding, Tolerance, takes_ids, tolerance_for
from muster.cli.verify.report import Verdict, print_json, print_table
from muster.client import NO_READ_TIMEOUT, Json, admin_client, json_of
from muster.common.errors import RequestError, SetupError
from muster.common.process.children import child_process, describe_exit
from muster.common.protocol.features import PLAIN_TEXT
from muster.common.protocol.messages import WORKER_HEADER
from muster.flags import ClientFlags, flag

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifyFlags:
    model_path: str | None = flag(None, "The reference: a model, named as a worker's is.", show_default="MODEL")
    revision: str | None = flag(None, "A branch, tag or commit of the reference.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the reference.")
    max_prompt_tokens: int = flag(6000, "The longest prompt.", min=16)
    attached_precision: Literal["float32", "float16", "bfloat16", "int8", "int4"] = flag(
        "bfloat16", "The tolerance for workers that state no precision."
    )
    json: bool = flag(False, "Print JSON, not tables.")


async def verify(model: str, flags: VerifyFlags, client: ClientFlags) -> list[str]:
    """The names of the workers that do not agree."""
    async with admin_client(client) as http:
        workers = await _live_workers(http, model)
        reference = await _ask_reference(model, flags, workers)
        verdicts = []
        for worker in workers:
            logger.info("Checking worker %s.", worker["name"])
            precision = worker["precision"] or flags.attached_precision
            tolerance = tolerance_for(precision, reference)
            checked = _findings(http, model, worker, tolerance, reference, _longest_prompt(worker, flags))
            findings = [finding async for finding in checked]
            verdicts.append(Verdict(worker["name"], worker["backend"], precision, tolerance, findings))
            if not flags.json:
                print_table(verdicts[-1])
    if flags.json:
        print_json(model, verdicts)
    return [verdict.name for verdict in verdicts if not verdict.passed]


async def _live_workers(http: httpx.AsyncClient, model: str) -> list[Json]:
    ready = [row for row in json_of(await http.get("/admin/workers"))["workers"] if row["state"] == "ready"]
    if workers := [row for row in ready if model in row["models"]]:
        return workers
    served = ", ".join(dict.fromkeys(name for row in ready for name in row["models"]))
    raise SetupError(f"No live worker serves {model}. {f'Name one of: {served}.' if served else 'Start one.'}")


def _only_chats(worker: Json) -> bool:
    return PLAIN_TEXT.intersection(worker["features"]) == {"chat"}


def _longest_prompt(worker: Json, flags: VerifyFlags) -> int:
    reply = REPLY_TOKENS + 1 if PLAIN_TEXT.intersection(worker["features"]) else 0
    context = worker["context_length"]
    return min(flags.max_prompt_tokens, context - reply) if context else flags.max_prompt_tokens


async def _ask_reference(model: str, flags: VerifyFlags, workers: list[Json]) -> Reference:
    logger.info("Running the reference on this machine's CPU.")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "reference")
        order = ReferenceRequest(
            flags.model_path or model,
            flags.revision,
            flags.trust_remote_code,
            long_prompts=sorted({_longest_prompt(worker, flags) for worker in workers}),
            as_chats=any(map(_only_chats, workers)),
            as_texts=not all(takes_ids(worker["features"]) or _only_chats(worker) for worker in workers),
            is_exact=any(
                takes_ids(worker["features"]) and (worker["precision"] or flags.attached_precision) == "float32"
                for worker in workers
            ),
            result_file=str(result),
        )
        async with child_process("muster.cli.verify.reference:main", order) as child:
            try:
                if await child.receive(Written) is None:
                    ending = describe_exit(await child.process.wait())
                    raise SetupError(f"Its process {ending}. For less memory, lower --max-prompt-tokens.")
            except SetupError as error:
                advice = "" if flags.model_path else " The reference is MODEL unless --model-path names it."
                raise SetupError(f"The reference did not run. {error}{advice}") from None
        return msgspec.msgpack.decode(await asyncio.to_thread(result.read_bytes), type=Reference)


async def _findings(
    http: httpx.AsyncClient, model: str, worker: Json, tolerance: Tolerance, reference: Reference, longest: int
) -> AsyncIterator[Finding]:
    async def post(route: str, body: Json) -> Json:
        pinned = {WORKER_HEADER: worker["name"]}
        return json_of(await http.post(route, json={"model": model, **body}, headers=pinned, timeout=NO_READ_TIMEOUT))

    checker = Checker(post, worker["features"], tolerance, reference)
    cases = [case for case in reference.cases if case.vector or case.is_chat == _only_chats(worker)]
    cases = [case for case in cases if takes_ids(worker["features"]) or not case.is_untied]
    # Of the long ones, which come shortest first, this keeps the last that fits.
    for case in {case.name: case for case in cases if len(case.ids) <= longest}.values():
        try:
            yield await checker.check(case)
        except RequestError as error:
            yield Finding(case.name, len(case.ids), error=str(error))

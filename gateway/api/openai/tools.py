"""The tools that a chat offers. Their schemas stay JSON, so that megabytes of them cost little."""

from typing import Any, Literal

from msgspec import Raw, Struct

from common import limits
from common.errors import RequestError, excerpt
from common.generation import Tool, Tools
from gateway.api.json_input import NULL, decode, json_object


class _Function(Struct, gc=False):
    name: str
    description: str | None = None
    parameters: Raw = NULL
    strict: bool | None = None


class _Tool(Struct, gc=False):
    function: _Function
    type: Literal["function"] | None = None


def read_tools(tools: Raw, tool_choice: Raw, parallel: bool | None) -> Tools | None:
    given = decode(tools, list[_Tool] | None, "tools") or []
    if len(given) > limits.TOOLS:
        raise RequestError.invalid("tools", f"`tools` holds more than {limits.TOOLS}. Offer fewer.")
    offered = tuple(_translate(tool.function, index) for index, tool in enumerate(given))
    choice: Any = decode(tool_choice, Literal["auto", "none", "required"] | _Tool | None, "tool_choice") or "auto"
    if isinstance(choice, _Tool):
        if (name := choice.function.name) not in (tool.name for tool in offered):
            raise RequestError.invalid("tool_choice", f"`tool_choice` names {excerpt(name)}, which is not in `tools`.")
        return Tools(offered, "required", name, parallel)
    if choice == "required" and not offered:
        raise RequestError.invalid("tool_choice", "`tool_choice` requires a call, and `tools` offers none.")
    return Tools(offered, choice, None, parallel) if offered else None


def _translate(function: _Function, index: int) -> Tool:
    parameters = json_object(function.parameters, f"tools[{index}].function.parameters")
    return Tool(function.name, function.description, parameters, function.strict)

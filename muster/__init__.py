"""Muster turns the machines a team already owns into one LLM endpoint."""

from importlib.metadata import version

from common.encoding import EmbeddingRequest, Embeddings, RerankRequest, Scores
from common.errors import MusterError, RequestError, SetupError
from common.generation import Chat, Choice, Delta, Finish, Image, Message, Sampling, Text, Tokens
from common.status import Capabilities
from muster.runtime import Runtime
from workers.base import BaseModelWorker

__all__ = [
    "BaseModelWorker",
    "Capabilities",
    "Chat",
    "Choice",
    "Delta",
    "EmbeddingRequest",
    "Embeddings",
    "Finish",
    "Image",
    "Message",
    "MusterError",
    "RequestError",
    "RerankRequest",
    "Runtime",
    "Sampling",
    "Scores",
    "SetupError",
    "Text",
    "Tokens",
    "__version__",
]

__version__ = version("muster-llm")

"""Muster turns the machines a team already owns into one LLM endpoint."""

from importlib.metadata import version

__all__ = ["__version__"]

__version__ = version("muster-llm")

"""The kinds of layer that the cuda backend has. A manifest asks too, so this imports no more than the models do."""

from muster.workers.models.kinds import refuse_lacking
from muster.workers.models.spec import ModelSpec


def check_kinds(spec: ModelSpec) -> None:
    refuse_lacking(spec, (), "The cuda backend", "Use --backend vllm, llama.cpp or transformers")

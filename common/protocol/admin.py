"""The bodies of the admin routes. An unknown field is refused: a misspelt limit must not pass for none."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

Quantization = Literal["int8", "int4"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
KvCacheDtype = Literal["auto", "float16", "float32"]
# Never a class of the user's own: which code a machine runs is for its own flags to say.
Backend = Literal["auto", "cpu", "cuda", "mlx", "transformers", "llama.cpp", "vllm"]

_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Path = Annotated[str, Meta(min_length=1, max_length=4096)]
_Limit = Annotated[int, Meta(ge=1, le=10**12)]
_Seconds = Annotated[float, Meta(gt=0, le=10**11)]
_Models = Annotated[tuple[_Name, ...], Meta(min_length=1, max_length=256)]
_Aliases = Annotated[tuple[_Name, ...], Meta(max_length=64)]
_Replicas = Annotated[int, Meta(ge=1, le=1024)]
_Bytes = Annotated[int, Meta(ge=1, le=1 << 50)]
_Context = Annotated[int, Meta(ge=2, le=1 << 30)]
_Concurrency = Annotated[int, Meta(ge=1, le=65_536)]
_Split = Annotated[int, Meta(ge=1, le=64)]


class KeyLimits(Struct, kw_only=True, forbid_unknown_fields=True):
    models: _Models | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    concurrency: _Limit | None = None
    expires_in: _Seconds | None = None
    expires_at: _Seconds | None = None  # since 1970


class NewKey(KeyLimits, kw_only=True):
    name: _Name


class KeyEdit(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that is left out stays as it is. Null lifts that limit."""

    models: _Models | UnsetType | None = UNSET
    requests_per_minute: _Limit | UnsetType | None = UNSET
    tokens_per_minute: _Limit | UnsetType | None = UNSET
    concurrency: _Limit | UnsetType | None = UNSET
    expires_in: _Seconds | UnsetType | None = UNSET
    expires_at: _Seconds | UnsetType | None = UNSET


class Rotation(Struct, kw_only=True, forbid_unknown_fields=True):
    evict: bool = False


class NewInvitation(Struct, kw_only=True, forbid_unknown_fields=True):
    expires_in: _Seconds = 24 * 3600


class ModelEntry(Struct, kw_only=True, forbid_unknown_fields=True):
    """All that an admin says of a model, but its name."""

    model_path: _Path
    revision: _Name | None = None
    aliases: _Aliases = ()
    replicas: _Replicas = 1
    on_demand: bool = False
    idle_timeout: _Seconds | None = None
    memory: _Bytes | None = None  # for each replica
    split: _Split | None = None
    quantization: Quantization | None = None
    dtype: Dtype | None = None
    kv_cache_dtype: KvCacheDtype | None = None
    context_length: _Context | None = None
    backend: Backend | None = None
    concurrency: _Concurrency | None = None
    experts_from_disk: bool | None = None


class NewModel(ModelEntry, kw_only=True):
    name: _Name | None = None
    dry_run: bool = False  # only say whether and where it would fit


class ModelEdit(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that is left out stays as it is. Null gives it its default."""

    aliases: _Aliases | UnsetType | None = UNSET
    replicas: _Replicas | UnsetType | None = UNSET
    on_demand: bool | UnsetType | None = UNSET
    idle_timeout: _Seconds | UnsetType | None = UNSET
    memory: _Bytes | UnsetType | None = UNSET
    split: _Split | UnsetType | None = UNSET
    quantization: Quantization | UnsetType | None = UNSET
    dtype: Dtype | UnsetType | None = UNSET
    kv_cache_dtype: KvCacheDtype | UnsetType | None = UNSET
    context_length: _Context | UnsetType | None = UNSET
    backend: Backend | UnsetType | None = UNSET
    concurrency: _Concurrency | UnsetType | None = UNSET
    experts_from_disk: bool | UnsetType | None = UNSET
    dry_run: bool = False


class WeightUpdate(Struct, kw_only=True):
    """SGLang's callers send more fields, which are ignored."""

    model_path: _Path
    model: _Name | None = None  # may be left out if there is only one
    revision: _Name | None = None


class DesiredState(Struct, kw_only=True, forbid_unknown_fields=True):
    """What `muster apply` reads from its file."""

    models: Annotated[dict[_Name, ModelEntry], Meta(max_length=1024)] = {}
    keys: Annotated[dict[_Name, KeyLimits], Meta(max_length=10_000)] | None = None  # None leaves the keys alone
    prune: bool = False
    dry_run: bool = False


def named_fields(edit: KeyEdit | ModelEdit) -> dict[str, Any]:
    return {name: value for name, value in asdict(edit).items() if value is not UNSET and name != "dry_run"}

"""The cluster's three secrets, from flags or the state folder."""

from dataclasses import dataclass

from common.errors import SetupError
from common.secrets import ADMIN_KEY, API_KEY, JOIN_TOKEN, SecretStore, default_state_folder, is_usable_secret
from muster.flags import ClientFlags, ClusterFlags, ControllerFlags, comma_list


@dataclass(frozen=True)
class Credentials:
    join_token: str
    admin_key: str
    api_keys: tuple[str, ...]
    from_state_folder: frozenset[str]  # those that the user has yet to learn, and that may be printed


def secret_store(cluster: ClusterFlags | ClientFlags) -> SecretStore:
    try:
        return SecretStore((cluster.state_dir or default_state_folder()).expanduser().absolute())
    except RuntimeError:
        raise SetupError("Cannot find the home folder for the state. Give --state-dir a full path.") from None


def checked_secret(flag: str, secret: str | None) -> str | None:
    if secret is not None and not is_usable_secret(secret):
        raise SetupError(f"{flag} is empty, or holds characters that no header can carry. Use printable ASCII.")
    return secret


def controller_credentials(cluster: ClusterFlags, flags: ControllerFlags, *, on_loopback: bool) -> Credentials:
    store, given_keys = secret_store(cluster), comma_list(flags.api_keys)
    for key in given_keys or ([] if flags.api_keys is None else [""]):
        checked_secret("--api-keys", key)
    join_token = checked_secret("--join-token", cluster.join_token) or store.find_or_create(JOIN_TOKEN)
    admin_key = checked_secret("--admin-key", flags.admin_key) or store.find_or_create(ADMIN_KEY)
    api_keys = given_keys
    if given_keys or not on_loopback or store.find(API_KEY):
        # Made even beside given keys: an API that has had a key must not open up when the flag is forgotten.
        stored_key = store.find_or_create(API_KEY)
        api_keys = given_keys or (stored_key,)
    stored = frozenset({join_token, *api_keys}) - {cluster.join_token, *given_keys}
    return Credentials(join_token, admin_key, api_keys, stored)

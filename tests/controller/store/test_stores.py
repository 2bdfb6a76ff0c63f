"""One suite for SQLite and Redis, and the ledger over both."""

import asyncio
import contextlib
import sqlite3

import psutil
import pytest
import redis

from muster.common.errors import RequestError, SetupError
from muster.common.protocol.keys import Key, digest_of
from muster.common.protocol.reports import Usage
from muster.controller.auth.keys import stored_keys
from muster.controller.store.base import Record, StoreAwayError
from muster.controller.store.ledger import Ledger
from muster.controller.store.redis_store import RedisStore
from muster.controller.store.sqlite_store import SqliteStore
from muster.controller.usage import FIRST_DAY, LAST_DAY, UsageLog
from tests.support.cluster import error_of, eventually, running_cluster
from tests.support.processes import free_port
from tests.support.redis_server import running_redis

ODD = 'na\u00efve \U0001f511 "x"; DROP TABLE records; -- *'


@pytest.fixture
async def closing():
    async with contextlib.AsyncExitStack() as stack:
        yield lambda store: stack.push_async_callback(store.aclose) and store


@pytest.fixture(params=["sqlite", "redis"])
def connect(request, tmp_path, redis_url, closing):
    """Each call opens the same store anew."""
    return lambda: closing(SqliteStore(tmp_path / "db") if request.param == "sqlite" else RedisStore(redis_url, None))


def usage(day="2026-01-02", reporter="g", requests=1, key=ODD):
    return Usage(day, reporter, "id", key, "m", requests, 10 * requests, 2**40 * requests, 0)


async def test_records_are_kept_and_seen_by_another_connection(connect):
    ours, theirs = connect(), connect()
    assert (await theirs.revision(), await theirs.read()) == ("", {})
    await ours.write(records := {f"key/{ODD}": Record(5, ODD), "model/gone": Record(1_800_000_000_000, "")})
    first = await theirs.revision()
    assert first and await theirs.read() == records
    await ours.write({"model/gone": Record(1_800_000_000_001, "back")})
    assert await theirs.revision() != first


@pytest.mark.parametrize("lesser", [Record(9, "z"), Record(10, "B"), Record(10, "")])
@pytest.mark.parametrize("is_first", [True, False])
async def test_the_greater_record_stands_in_either_order(connect, lesser, is_first):
    store, greater = connect(), Record(10, "a")
    for record in (lesser, greater) if is_first else (greater, lesser):
        await store.write({"x": record})
    assert await store.read() == {"x": greater}


async def test_usage_that_is_heard_twice_or_late_counts_once(connect):
    store, others = connect(), [usage(reporter="h"), usage("2026-01-03")]
    for rows in ([usage(requests=2)], [usage(requests=3), *others], [usage(requests=3)], [usage()], []):
        await store.add_usage(rows)
    assert set(await connect().usage(FIRST_DAY, LAST_DAY)) == {usage(requests=3), *others}
    assert await store.usage("2026-01-03", "2026-01-03") == [others[1]]


async def test_a_newer_format_is_refused_and_left_alone(connect, tmp_path, redis_url):
    await connect().write({"x": Record(1, "kept")})
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db, redis.Redis.from_url(redis_url) as client:
        db.execute("PRAGMA user_version = 2"), client.set("muster:format", 2)
        with pytest.raises(SetupError, match=r"format 2.*Upgrade Muster"):
            await Ledger(connect()).open()
        db.execute("PRAGMA user_version = 1"), client.set("muster:format", 1)
    assert await connect().read() == {"x": Record(1, "kept")}


async def test_a_damaged_database_is_named_and_left_alone(tmp_path, closing):
    (path := tmp_path / "db").write_bytes(content := b"not a database" * 100)
    with pytest.raises(SetupError, match="is damaged"):
        await Ledger(closing(SqliteStore(path))).open()
    assert path.read_bytes() == content


async def test_a_full_disk_refuses_a_key_and_loses_nothing(tmp_path):
    async with running_cluster(store=(store := SqliteStore(tmp_path / "db"))) as cluster:
        kept = (await cluster.admin("POST", "keys", name="kept")).json()["key"]
        large = {"name": "large", "models": [f"{number:0200}" for number in range(256)]}
        await store._run(lambda db: db.execute("PRAGMA max_page_count = 1").close())
        refused = await cluster.admin("POST", "keys", **large)
        assert error_of(refused) == (503, "store_unavailable") and "disk is full" in refused.text
        assert [key.digest for key in cluster.controller.keys.every()] == [digest_of(kept)]
        await store._run(lambda db: db.execute("PRAGMA max_page_count = 1000").close())
        assert (await cluster.admin("POST", "keys", **large)).is_success
    assert (tmp_path / "db").stat().st_mode & 0o777 == 0o600


async def test_usage_reaches_redis_while_the_disk_is_full_and_the_disk_afterwards(tmp_path, redis_url, closing):
    await (ledger := Ledger(closing(SqliteStore(tmp_path / "db")), closing(RedisStore(redis_url, None)))).open()
    (log := UsageLog(ledger)).add([row := usage(key="k" * 50_000)])
    for pages, on_disk in ((1, []), (1000, [row])):
        await ledger.local._run(lambda db, pages=pages: db.execute(f"PRAGMA max_page_count = {pages}").close())
        await log.flush()
        assert [await store.usage(FIRST_DAY, LAST_DAY) for store in (ledger.shared, ledger.local)] == [[row], on_disk]


async def test_controllers_refill_a_redis_that_lost_everything_and_no_stale_copy_wins(tmp_path, closing):
    port = free_port()

    async def controller(name):
        ledger = Ledger(closing(SqliteStore(tmp_path / name)), closing(RedisStore(f"redis://127.0.0.1:{port}", None)))
        await ledger.open()
        return ledger

    with running_redis(port):
        first = await controller("first")
        await first.put("key", "k", Key(name="k", digest="k"))
        await controller("stale")
        await first.put("key", "k", revoked := Key(name="k", digest="k", revoked_at=1))
        (log := UsageLog(first)).add([usage()])
        await log.flush()
    with pytest.raises(RequestError, match=r"not stored\. Cannot use Redis"):
        await first.put("key", "other", revoked)
    assert stored_keys(await controller("first")) == (revoked,)

    with running_redis(port):
        await controller("stale")
        await UsageLog(await controller("first")).flush()
        await controller("stale")
        newcomer = await controller("new")
        assert stored_keys(newcomer) == (revoked,)
        assert [row["requests"] for row in await UsageLog(newcomer).rows(FIRST_DAY, LAST_DAY)] == [1]


async def test_a_write_on_a_revision_that_has_passed_changes_nothing(connect):
    ours, theirs = connect(), connect()
    assert await ours.write({"x": Record(1, "ours")}, "")
    assert not await theirs.write({"x": Record(2, "theirs")}, "")
    assert await theirs.write({"y": Record(2, "theirs")}, await theirs.revision())
    assert await ours.read() == {"x": Record(1, "ours"), "y": Record(2, "theirs")}


async def test_a_read_only_disk_is_not_called_full(tmp_path):
    async with running_cluster(store=(store := SqliteStore(tmp_path / "db"))) as cluster:
        await store._run(lambda db: db.execute("PRAGMA query_only = 1").close())  # root ignores a file's mode
        refused = await cluster.admin("POST", "keys", name="ada")
        assert (
            refused.status_code == 503 and "read-only: check the mount" in refused.text and "space" not in refused.text
        )


@pytest.mark.slow
async def test_writes_follow_a_primary_that_is_demoted_and_keeps_its_connections(closing):
    with running_redis() as old_url, running_redis() as new_url:
        old, new = redis.Redis.from_url(old_url), redis.Redis.from_url(new_url)

        def demote(server, primary_url):
            redis.Redis.from_url(primary_url).replicaof("NO", "ONE")
            server.replicaof("127.0.0.1", primary_url.rpartition(":")[2])

        ledgers = [Ledger(closing(SqliteStore(None)), closing(RedisStore(old_url, None))) for _ in range(2)]
        await ledgers[0].put("key", "k", Key(name="k", digest="k"))
        polling = asyncio.create_task(ledgers[1].keep())
        await eventually(lambda: stored_keys(ledgers[1]))

        demote(old, new_url)  # which has never had the key
        await ledgers[0].put("key", "k", revoked := Key(name="k", digest="k", revoked_at=1))
        assert b"revoked_at" in new.hget("muster:records", "key/k")
        await eventually(lambda: stored_keys(ledgers[1]) == (revoked,))

        demote(new, old_url)  # and back
        await ledgers[0].put("key", "other", Key(name="other", digest="other"))
        assert old.hlen("muster:records") == 2
        await eventually(lambda: len(stored_keys(ledgers[1])) == 2)
        polling.cancel()


async def test_no_connection_to_a_redis_that_has_died_stays_in_the_pool(closing):
    with running_redis() as url:
        store = closing(RedisStore(url, None))
        await store.time()
        before = psutil.Process().num_fds()
        await asyncio.gather(*(store.time() for _ in range(5)))
        assert psutil.Process().num_fds() > before
    with pytest.raises(StoreAwayError):
        await store.time()
    await eventually(lambda: psutil.Process().num_fds() < before)

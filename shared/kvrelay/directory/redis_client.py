"""From --redis-url to a client of one Redis or Valkey server, of Sentinels, or of a Cluster."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis import ResponseError
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import SSLConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvrelay.errors import StartupError
from kvrelay.net.addresses import LOOPBACK

TIMEOUT_SECONDS = 2.0
REDIS_PORT, SENTINEL_PORT = 6379, 26379
_SCHEMES = {"valkey": "redis", "valkeys": "rediss", "sentinel": "redis"}
_FORMS = (
    "redis://[:PASSWORD@]HOST:6379/0, redis+cluster://HOST:6379,HOST:6379 "
    "or redis+sentinel://HOST:26379,HOST:26379/PRIMARY_NAME[/0]"
)


class RedisAddress(NamedTuple):
    hosts: list[tuple[str, int]]
    primary_name: str | None  # if the hosts are Sentinels
    url: str  # of the first host, in redis-py's own form

    @classmethod
    def parse(cls, url: str | None) -> "RedisAddress":
        if url is None:
            raise StartupError("--redis-url is required; `kvrelay serve` runs without Redis")
        try:
            return cls._parse(url)
        except ValueError as error:  # its text could quote a password
            raise StartupError(f"--redis-url must be like {_FORMS}") from error

    @classmethod
    def _parse(cls, url: str) -> "RedisAddress":
        scheme, separator, rest = url.partition("://")
        base, _, kind = scheme.partition("+")
        if not separator or kind not in ("", "cluster", "sentinel"):
            raise ValueError
        if base == "unix":
            return cls([(LOOPBACK, 0)], None, url)
        authority, slash, path = rest.partition("/")
        user, at, listed = authority.rpartition("@")
        first, name, default_port = listed.partition(",")[0], None, REDIS_PORT
        if "sentinel" in (base, kind):
            place, mark, query = path.partition("?")
            name, _, database = place.partition("/")
            path, default_port = database + mark + query, SENTINEL_PORT
            if not name:
                raise ValueError
        single = f"{_SCHEMES.get(base, base)}://{user}{at}{first}{slash}{path}"
        parse_url(single)
        parts = [urlsplit(f"//{each}") for each in listed.split(",")]
        return cls([(x.hostname or LOOPBACK, x.port or default_port) for x in parts], name, single)


class RedisConnection:
    """It follows a failover, provided that it is closed after any error.

    A demoted primary may keep its connections open, and only a new one finds its successor.
    """

    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._client: Any = None
        self._sentinels: list[Any] = []

    async def client(self) -> Any:
        """May raise RedisError or OSError, and can then be called again."""
        if self._client is None:
            name = self._address.primary_name
            self._client = self._of_sentinels(name) if name else await self._dial()
        return self._client

    async def close(self) -> None:
        """A Cluster's client keeps the nodes that it has learnt of, since the URL's may be gone."""
        for client in filter(None, (self._client, *self._sentinels)):
            await client.aclose()

    def _of_sentinels(self, primary_name: str) -> Any:
        options = self._options()
        theirs = {k: v for k, v in options.items() if k not in ("db", "username", "password")}
        for name in ("username", "password"):
            theirs[name] = theirs.pop(f"sentinel_{name}", None)
            options.pop(f"sentinel_{name}", None)
        sentinel = Sentinel(self._address.hosts, sentinel_kwargs=theirs, **options)
        self._sentinels = list(sentinel.sentinels)
        return sentinel.master_for(primary_name)

    async def _dial(self) -> Any:
        if len(self._address.hosts) == 1:
            server = Redis.from_url(self._address.url, **_settings())
            try:
                is_cluster = (await server.info("cluster")).get("cluster_enabled")
            except ResponseError:  # a proxy or an access list may forbid the question
                is_cluster = False
            finally:
                await server.aclose()
            if not is_cluster:
                return server
        options = self._options()
        options.pop("db", None)
        nodes = [ClusterNode(*each) for each in self._address.hosts]
        return RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)

    def _options(self) -> dict[str, Any]:
        given = dict(parse_url(self._address.url))
        is_tls = given.pop("connection_class", None) is SSLConnection
        kept = {name: value for name, value in given.items() if name not in ("host", "port")}
        return _settings() | kept | ({"ssl": True} if is_tls else {})


def _settings() -> dict[str, Any]:
    return {
        "protocol": 2,
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        "retry": Retry(NoBackoff(), 0),  # a write that may have failed is redone from a listing
    }

"""HTTP with the masters: finding the leader, reading its events, and making calls."""

import asyncio
import base64
import contextlib
import json
import ssl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
from yarl import URL

from changeover.cluster.drivers.mesos.calls import Json, id_of
from changeover.internal.v1.mesos_pb2 import MesosConfig

_SCHEDULER_API = "api/v1/scheduler"
_OPERATOR_API = "api/v1"
_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 30
_MISSED_HEARTBEATS = 3
_MAX_RECORD_BYTES = 2**28
_MAX_REDIRECTS = 3
_MISREADINGS = (AttributeError, KeyError, TypeError, ValueError)


class MasterError(Exception):
    """The subscription cannot be made, or can no longer be trusted."""


class FrameworkError(MasterError):
    """The leader sent an ERROR event. No other master would say otherwise."""


class InvalidCallError(MasterError):
    """The master could not read one call, and certainly did nothing about it."""


class Subscription:
    """One stream of events from the leading master, and the calls that belong to it."""

    def __init__(
        self, http: aiohttp.ClientSession, master: URL, stream: aiohttp.ClientResponse
    ) -> None:
        self.master = master
        self.framework_id = ""
        self.master_info: Json = {}
        self._http = http
        self._stream = stream
        self._longest_silence: float = _ANSWER_SECONDS

    async def begin(self) -> None:
        event = await self.next_event()
        with explained(self.master):
            subscribed = event["subscribed"]
            self.framework_id = subscribed["framework_id"]["value"]
            self.master_info = subscribed.get("master_info", {})
            heartbeat = subscribed.get("heartbeat_interval_seconds", 15)
            self._longest_silence = _MISSED_HEARTBEATS * heartbeat

    async def next_event(self) -> Json:
        """Each record is its length in bytes, a newline, and JSON. Chunks may split it anywhere."""
        with explained(self.master):
            async with asyncio.timeout(self._longest_silence):
                length = await self._stream.content.readline()
                if not length:
                    raise MasterError(f"{self.master} closed the stream")
                if not 0 < int(length) <= _MAX_RECORD_BYTES:
                    raise ValueError(f"a record of {int(length)} bytes")
                event = _parsed(await self._stream.content.readexactly(int(length)))
            if event.get("type") == "ERROR":
                raise FrameworkError(event["error"]["message"])
            return event

    async def call(self, call: Json) -> None:
        """Returning means only that the master has read it."""
        body = {"framework_id": id_of(self.framework_id), **call}
        with explained(self.master):
            headers = {"Mesos-Stream-Id": self._stream.headers["Mesos-Stream-Id"]}
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                await _post(self._http, self.master / _SCHEDULER_API, body, headers) as response,
            ):
                if response.status == 202:
                    return
                text = await _text_of(response)
        # A stale stream or an unknown framework gets 400 as well, in other words.
        is_invalid = response.status == 400 and text.startswith("Failed to ")
        error = InvalidCallError if is_invalid else MasterError
        raise error(f"{self.master} answered {call['type']} with {response.status}: {text}")

    async def get_agents(self) -> Json:
        with explained(self.master):
            url, call = self.master / _OPERATOR_API, {"type": "GET_AGENTS"}
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                await _post(self._http, url, call) as response,
            ):
                if response.status != 200:
                    raise await _refusal(self.master, response)
                agents: Json = _parsed(await response.read())["get_agents"]
                return agents


class Masters:
    """The masters that the config lists, of which one leads."""

    def __init__(self, config: MesosConfig) -> None:
        self._config = config
        self._listed = [URL(master) for master in config.masters]

    @contextlib.asynccontextmanager
    async def subscribe(self, call: Json) -> AsyncIterator[Subscription]:
        """The secret and the certificates are read each time, so they can be rotated."""
        async with aiohttp.ClientSession(
            headers=self._headers(),
            connector=aiohttp.TCPConnector(ssl=self._tls()),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        ) as http:
            master, stream = await self._find_leader(http, call)
            with contextlib.closing(stream):
                subscription = Subscription(http, master, stream)
                await subscription.begin()
                yield subscription

    async def _find_leader(
        self, http: aiohttp.ClientSession, call: Json
    ) -> tuple[URL, aiohttp.ClientResponse]:
        failures: dict[str, None] = {}
        for master in self._listed:
            try:
                return await self._follow(http, master, call)
            except MasterError as error:  # A standby may name a leader that has died.
                failures[str(error)] = None
        raise MasterError("; ".join(failures))

    async def _follow(
        self, http: aiohttp.ClientSession, master: URL, call: Json
    ) -> tuple[URL, aiohttp.ClientResponse]:
        for _ in range(_MAX_REDIRECTS):
            with explained(master):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    response = await _post(http, master / _SCHEDULER_API, call)
                    if response.status == 200:
                        return master, response
                    async with response:
                        if response.status != 307:
                            raise await _refusal(master, response)
                master = self._leader_named(master, URL(response.headers["Location"]))
        raise MasterError(f"{master} and its peers name one another as the leader")

    def _leader_named(self, standby: URL, location: URL) -> URL:
        """A Location has no scheme. If a proxy adds one, it still cannot turn TLS off."""
        named = standby.join(location)
        for listed in self._listed:
            if (listed.host, listed.port) == (named.host, named.port):
                return listed
        leader = URL.build(scheme=standby.scheme, host=named.host or "", port=named.port)
        if self._config.secret_file:
            raise MasterError(
                f"{standby} says that {leader} leads, but the secret goes only to the hosts in "
                "mesos.masters; add it there"
            )
        return leader

    def _headers(self) -> dict[str, str]:
        # Exactly these: Mesos refuses a charset, and refuses to be asked for RecordIO.
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        if file := self._config.secret_file:
            try:
                secret = Path(file).read_bytes().rstrip(b"\r\n")
            except OSError as error:
                raise MasterError(f"{file} cannot be read: {error.strerror}") from error
            login = base64.b64encode(self._config.principal.encode() + b":" + secret)
            headers["Authorization"] = f"Basic {login.decode()}"
        return headers

    def _tls(self) -> ssl.SSLContext | bool:
        config = self._config
        if not (config.ca_file or config.certificate_file):
            return True
        try:
            context = ssl.create_default_context(cafile=config.ca_file or None)
            if config.certificate_file:
                # With no password given, an encrypted key would prompt on the terminal.
                context.load_cert_chain(config.certificate_file, config.key_file or None, "")
        except OSError as error:
            files = filter(None, (config.ca_file, config.certificate_file, config.key_file))
            raise MasterError(f"{', '.join(files)} cannot be loaded: {error}") from error
        return context


@contextlib.contextmanager
def explained(master: URL) -> Iterator[None]:
    """Whatever goes wrong in talking to a master, or in reading its words, is a MasterError."""
    try:
        yield
    except TimeoutError as error:
        raise MasterError(f"{master} has not answered in time") from error
    except (aiohttp.ClientPayloadError, asyncio.IncompleteReadError) as error:
        raise MasterError(f"{master} dropped the connection") from error
    except (aiohttp.ClientError, OSError) as error:
        raise MasterError(f"{master} cannot be reached: {error}") from error
    except (aiohttp.http.HttpProcessingError, *_MISREADINGS) as error:
        raise MasterError(f"{master} does not answer as Mesos does: {error!r:.200}") from error


async def _post(
    http: aiohttp.ClientSession, url: URL, body: Json, headers: dict[str, str] | None = None
) -> aiohttp.ClientResponse:
    data = json.dumps(body, ensure_ascii=False).encode()
    return await http.post(url, data=data, headers=headers, allow_redirects=False)


def _parsed(body: bytes) -> Json:
    """A message may quote a program's output, and Mesos does not check that it is UTF-8."""
    parsed: Json = json.loads(body.decode(errors="replace"))
    return parsed


async def _text_of(response: aiohttp.ClientResponse) -> str:
    return (await response.content.read(500)).decode(errors="replace").strip()


async def _refusal(master: URL, response: aiohttp.ClientResponse) -> MasterError:
    if response.status == 401:
        return MasterError(f"{master} answered 401; check mesos.principal and mesos.secret_file")
    return MasterError(f"{master} answered {response.status}: {await _text_of(response)}")

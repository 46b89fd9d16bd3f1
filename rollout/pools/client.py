"""The trainer's side of a pool in another process, which `jaxrl4llm pool` runs."""

import asyncio
import dataclasses
import io
import logging
import os
import secrets
import ssl
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxrl4llm.base.errors import UsageError, require
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.records import Completion, Request, RequestId
from jaxrl4llm.base.secrets.api_keys import require_private
from jaxrl4llm.models.freezing import folded
from jaxrl4llm.models.model import Model
from jaxrl4llm.models.rounding import rounded_weights
from jaxrl4llm.rollout.pools import tls, wire
from jaxrl4llm.runtime.threads import in_background
from jaxrl4llm.sharding import hosts
from jaxrl4llm.sharding.transfer import to_host

_HEARTBEAT_SECONDS = 1.0
# For calls during which the pool may compile.
_START_SECONDS = 1800.0
_SLOWEST_BYTES_A_SECOND = 1e6
_log = logging.getLogger(__name__)


class _Failed(Exception):
    """A call that did not reach the pool, or that the pool refused."""


class _Untrusted(_Failed):
    """A call that was never sent, because the pool's certificate was not accepted."""


class RemotePool:
    """A sampler in another process, reached over HTTP.

    A request is one call, made once the pool has the newest weights.

    Attributes:
        failure: Why it is out of use. Each update of the weights tries it again.
    """

    devices: frozenset[Any] = frozenset()

    def __init__(
        self,
        url: str,
        model: Model,
        sizes: Mapping[str, int],
        interrupts: bool,
        seconds: float,
        replay_routes: bool = True,
    ) -> None:
        require(
            not model.decoder.config.vision,
            "a pool in another process cannot sample from a model with a vision tower; give the "
            "pool a mesh of this one.",
        )
        require_private(url, "a pool's key and the weights")
        self._url, self._model, self._seconds = url.rstrip("/"), model, seconds
        self._key = os.environ.get(wire.KEY_VARIABLE, "").strip()
        identity = wire.identity(model.decoder, model.tokenizer.stop_ids)
        self._handshake: dict[str, Any] = {
            "identity": identity,
            "sizes": dict(sizes),
            "interrupts": interrupts,
            "replay_routes": replay_routes,
        }
        if form := model.decoder.frozen:
            self._handshake["frozen"] = dataclasses.asdict(form)
        # A frozen base's arrays, by their numbers, with their copies. The pool keeps those it has.
        self._base: dict[int, tuple[jax.Array, np.ndarray]] = {}
        self._sent: dict[int, np.ndarray] = {}
        self.failure: str | None = None
        self.counters: Counter[str] = Counter()
        self.slots, self._dtype = 1, "float32"
        self._client: Any = None
        self._tls = self._tls_from_key = tls.client_context(self._key)
        self._heartbeat = Future[None]()
        self._unsent: tuple[list[np.ndarray], int] | None = None
        self._syncing: asyncio.Task[None] | None = None
        self._calls: dict[RequestId, tuple[Request, Future[Any]]] = {}

    def open(self) -> None:
        require(
            self._key, f"the pool at {self._url} needs its key; put it in ${wire.KEY_VARIABLE}."
        )
        try:
            in_background(self._connect()).result()
        except _Failed as error:
            self.close()
            raise UsageError(f"cannot use the pool at {self._url}: {error}") from error
        self._heartbeat = in_background(self._watch())

    def close(self) -> None:
        for future in (self._heartbeat, *(call for _, call in self._calls.values())):
            future.cancel()
        in_background(self._disconnect()).result()

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def is_ready(self) -> bool:
        return any(call.done() for _, call in self._calls.values())

    def set_params(self, params: Params, version: int = 0) -> None:
        """Copies the weights to the host, on every host, and sends them in the background."""
        leaves, decoder = [], self._model.decoder
        for number, leaf in enumerate(jax.tree.leaves(folded(params))):
            if not decoder.frozen:  # A device rounds far faster than the host.
                leaf = rounded_weights(leaf, wire.leaf_dtype(leaf.shape, decoder.dtype))
            known, copy = self._base.get(number, (None, None))
            # A copy, since on a CPU the array would share memory that the next update takes over.
            leaves.append(copy if known is leaf and copy is not None else np.array(to_host(leaf)))
            if decoder.frozen:
                self._base[number] = leaf, leaves[-1]
        if hosts.is_leader():
            in_background(self._queue_weights(leaves, version)).result()

    def submit(self, request: Request, so_far: Completion | None = None) -> None:
        assert so_far is None, "only whole requests are sent to another process"
        self._calls[request.id] = request, in_background(self._generate(request))

    def abort(self, request_id: RequestId) -> Completion:
        """Cancels the call, which frees the request's slot. Its tokens so far are not sent."""
        request, call = self._calls.pop(request_id)
        call.cancel()
        return Completion(request, (), (), (), "abort")

    def collect(self) -> list[Completion]:
        answered = [
            request_id
            for request_id, (_, call) in self._calls.items()
            if call.done() and call.result()
        ]
        ended = [self._calls.pop(request_id) for request_id in answered]
        if ended:
            self.counters["dispatches"] += 1
        return [wire.read_completion(request, call.result()) for request, call in ended]

    def lost(self) -> list[RequestId]:
        """Returns the requests that will never be answered."""
        return [
            request_id
            for request_id, (_, call) in self._calls.items()
            if (not call.result() if call.done() else self.failure)
        ]

    def forget(self, episode: RequestId) -> None:
        in_background(self._try_post("forget", json=episode))

    def so_far(self, request_id: RequestId) -> Completion | None:
        """Returns `None`, since a reply arrives whole."""
        return None

    def reserve(self, prompt_length: int) -> None:
        """Does nothing: the pool sizes its own engine."""

    def dispatch(self) -> None:
        """Does nothing: the pool steps its own sampler."""

    def interrupt(self) -> None:
        """Does nothing: the pool interrupts its replies when new weights arrive."""

    def drop_params(self) -> None:
        """Does nothing: the pool's weights take none of this process's memory."""

    async def _connect(self) -> None:
        import aiohttp

        if not self._client:
            headers = {
                "Authorization": f"Bearer {self._key}",
                wire.SESSION_HEADER: secrets.token_hex(8),
            }
            self._client = aiohttp.ClientSession(
                headers=headers,
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=self._seconds),
            )
        await self._choose_tls()
        answer = await self._post("open", _START_SECONDS, json=self._handshake)
        self.slots, self._dtype, self._sent = answer["slots"], answer["dtype"], {}
        # The rest wait here, where they hold no connection.
        self._in_flight = asyncio.Semaphore(2 * self.slots)

    async def _choose_tls(self) -> None:
        """Finds out whether the pool's certificate comes from the key, or from an authority."""
        try:
            self._tls = self._tls_from_key
            await self._post("alive", self._seconds)
        except _Untrusted:
            self._tls = ssl.create_default_context()
            await self._post("alive", self._seconds)

    async def _watch(self) -> None:
        """Sends heartbeats, since a pool that hangs or vanishes closes no connection."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if not self.failure:
                await self._try_post("alive", self._seconds)

    async def _sync(self) -> None:
        """Sends the newest weights. Any that come meanwhile replace those that still wait."""
        while self._unsent:
            (leaves, version), self._unsent, was_down = self._unsent, None, self.failure
            try:
                if was_down:
                    await self._connect()
                for number, leaf in enumerate(leaves):
                    if self._sent.get(number) is leaf:
                        continue
                    is_frozen = self._model.decoder.frozen
                    dtype = leaf.dtype if is_frozen else wire.leaf_dtype(leaf.shape, self._dtype)
                    data = await asyncio.to_thread(rounded_weights, leaf, dtype)
                    seconds = self._seconds + leaf.nbytes / _SLOWEST_BYTES_A_SECOND
                    await self._post(f"weights/{number}", seconds, data=io.BytesIO(data.tobytes()))
                await self._post("publish", _START_SECONDS, json=version)
                self._sent = dict(enumerate(leaves)) if self._model.decoder.frozen else {}
            except _Failed as error:
                self.failure = str(error)
                continue
            if was_down:
                self.failure = None
                _log.warning("the pool at %s is in use again.", self._url)

    async def _queue_weights(self, leaves: list[np.ndarray], version: int) -> None:
        self._unsent = leaves, version
        if not self._syncing or self._syncing.done():
            self._syncing = asyncio.create_task(self._sync())

    async def _generate(self, request: Request) -> Any:
        if self._syncing:
            await asyncio.shield(self._syncing)
        async with self._in_flight:
            if self.failure:
                return None
            return await self._try_post("generate", json=wire.write_request(request))

    async def _try_post(self, path: str, seconds: float | None = None, **body: Any) -> Any:
        try:
            return await self._post(path, seconds, **body)
        except _Failed as error:
            self.failure = self.failure or str(error)
            return None

    async def _post(self, path: str, seconds: float | None = None, **body: Any) -> Any:
        import aiohttp

        url = f"{self._url}/{path}"
        try:
            # A redirect is not followed, since it could take the key to another host.
            async with (
                asyncio.timeout(seconds),
                self._client.post(url, allow_redirects=False, ssl=self._tls, **body) as response,
            ):
                if response.status != 200:
                    raise _Failed(f"status {response.status}: {await response.text():.400}")
                return await response.json()
        except aiohttp.ClientConnectorCertificateError as error:
            raise _Untrusted(
                f"the key is wrong, or its certificate is not trusted ({error.certificate_error}). "
                f"Set ${wire.KEY_VARIABLE} alike, or for a pool with --tls-cert, name the "
                "certificate's authority in $SSL_CERT_FILE."
            ) from error
        except (aiohttp.ClientSSLError, aiohttp.ServerDisconnectedError) as error:
            raise _Failed(f"{error}; check that it runs, and whether it speaks https") from error
        except (aiohttp.ClientError, TimeoutError, ValueError, RuntimeError) as error:
            raise _Failed(str(error) or "no answer in time") from error

    async def _disconnect(self) -> None:
        if self._syncing:
            self._syncing.cancel()
        if self._client:
            await self._client.close()

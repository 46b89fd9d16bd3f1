"""Messages between hosts, through the key-value store of `jax.distributed`.

A collective would queue behind device work, and time out while host 0 waits for a slow reward.
"""

import io
import itertools
import pickle
from typing import Any

import jax

# JAX has no public name for this client. Orbax uses it too.
from jax._src.distributed import global_state

from jaxrl4llm.base.errors import HostFailed

_ROOT = "jaxrl4llm"
# Messages are deleted in pages, once every host has read them.
_PAGE = 128
# Python handles a signal only between two waits.
_WAIT_MS = 500
_NUMPY = ("_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar")


class Channel:
    """Hosts call its methods in the same order, with `receive` where host 0 calls `send`."""

    def __init__(self) -> None:
        self._store: Any = global_state.client
        self.rank, self._count = global_state.process_id, global_state.num_processes
        self._turns = itertools.count()

    def send(self, message: Any) -> None:
        self._store.key_value_set_bytes(self._next_key(), pickle.dumps(message))

    def receive(self) -> Any:
        return self._get(self._next_key())

    def gather(self, value: Any) -> list[Any]:
        return self._exchange(self._next_key(), value)

    def post_signal(self, number: int) -> None:
        self._store.key_value_set(f"{_ROOT}/signal/{self.rank}", str(number), allow_overwrite=True)

    def posted_signal(self) -> int | None:
        posted = self._store.key_value_dir_get(f"{_ROOT}/signal/")
        return int(posted[0][1]) if posted else None

    def _next_key(self) -> str:
        page, line = divmod(next(self._turns), _PAGE)
        if page and not line:
            self._exchange(f"{_ROOT}/{page}/turned", None)
            if self.rank == 0:
                self._store.key_value_delete(f"{_ROOT}/{page - 1}/")
        return f"{_ROOT}/{page}/{line}"

    def _exchange(self, key: str, value: Any) -> list[Any]:
        self._store.key_value_set_bytes(f"{key}/{self.rank}", pickle.dumps(value))
        return [self._get(f"{key}/{rank}") for rank in range(self._count)]

    def _get(self, key: str) -> Any:
        """Waits as long as the others live, which JAX's heartbeats watch."""
        while True:
            try:
                found = self._store.blocking_key_value_get_bytes(key, _WAIT_MS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise HostFailed(f"host 0 cannot be reached: {error!s:.200}") from error
            else:
                return _Records(io.BytesIO(found)).load()


class _Records(pickle.Unpickler):
    """Builds only our records and arrays, since the store's port asks for no password."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "jaxrl4llm.base.records" and name.isidentifier():
            if getattr(found := super().find_class(module, name), "__module__", "") == module:
                return found
        elif module.partition(".")[0] == "numpy" and name in _NUMPY:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"a message between hosts may not hold a {module}.{name}")

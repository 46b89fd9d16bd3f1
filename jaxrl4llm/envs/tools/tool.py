"""What tools and toolkits are, and how an episode comes by its own."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxrl4llm.base.errors import UsageError, require


class ToolError(Exception):
    """The call failed, and the model is shown this message."""


class ToolsBroken(RuntimeError):
    """What a tool depends on has failed. That is not the model's doing, so the episode is lost."""


class Tool(NamedTuple):
    """`parameters` is a JSON schema. `call` takes the model's arguments as one dict."""

    name: str
    description: str
    parameters: dict[str, Any]
    call: Callable[[dict[str, Any]], Any]

    def described(self) -> dict[str, Any]:
        """In OpenAI's form."""
        about = {"name": self.name, "description": self.description}
        return {
            "type": "function",
            "function": about | {"parameters": copy.deepcopy(self.parameters)},
        }


@runtime_checkable
class Toolkit(Protocol):
    """Tools with state. An episode gets a deep copy of the object, or an instance of the class."""

    def tools(self) -> Sequence[Any]:
        """Functions, which are usually its own methods."""

    def close(self) -> Any:
        """Ends the episode's state. It may be called from another thread, to end a call."""


def for_episode(given: Iterable[Any]) -> list[Any]:
    """The functions as they are, and toolkits that nothing else has."""
    copied: dict[int, Any] = {}
    return [_own(one, copied) for one in listed(given)]


def listed(given: Any) -> list[Any]:
    require(
        isinstance(given, list | tuple),
        f"the tools are {given!r:.80}; give them as a list, even if there is only one.",
    )
    return list(given)


def require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        require(count == 1, f"{count} tools are called {name!r}; rename one, or leave it out.")


def _own(one: Any, copied: dict[int, Any]) -> Any:
    if not isinstance(one, Toolkit):
        require(
            callable(one) and not inspect.isclass(one),
            f"the tool {one!r:.80} is neither a function nor a toolkit, which has the methods "
            "tools() and close(). For a name such as 'python', use find_tools.",
        )
        require(
            not isinstance(getattr(one, "__self__", None), Toolkit),
            f"episodes would share the state of {one!r:.80}; give the toolkit, and not its method.",
        )
        return one
    try:
        return one() if inspect.isclass(one) else copy.deepcopy(one, copied)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"each episode needs a toolkit of its own, but {one!r:.80} gives none ({error}); give "
            "a class that needs no arguments, or an object that opens things only when it is used."
        ) from error

"""The tools that a model may call, as a request offers them and its history changes them."""

import json
from collections.abc import Collection
from dataclasses import replace

from launcher.text.conversation import NamedTool, Tool, ToolChoice
from server.api.common.errors import ApiError, invalid

_MAX_CHANGES = 10_000  # one item can change every tool, so the number of items is no bound


class Toolset:
    """Tracks which tools are callable as a history loads and removes them.

    A tool that the history loads is described at that point, and not in the prompt's list of tools.
    The start of the prompt then stays the same, and the prompt cache can reuse it.
    """

    def __init__(self) -> None:
        self._callable: dict[str, Tool] = {}
        self._unloaded: dict[str, Tool] = {}
        self._hosted: list[str] = []
        self._shown: set[str] = set()  # the tools whose definition the history has shown
        self._num_changes = 0

    def offer(self, tool: Tool, defer_loading: bool = False) -> None:
        """Add a tool of the request. With `defer_loading`, it is not callable until loaded."""
        tools = self._unloaded if defer_loading else self._callable
        tools[tool.name] = tool

    def offer_hosted(self, kind: str) -> None:
        """Record a tool that only its vendor's servers can run. The model is not told of it."""
        self._hosted.append(kind)

    def load(self, name: str) -> str:
        """Make a tool callable, and return the text that tells the model of it."""
        self._count_change()
        tool = self._unloaded.pop(name, None)
        if tool:
            self._callable.setdefault(name, replace(tool, deferred=True))
        if not tool or name in self._shown:
            return f"The tool {name} is {'' if name in self._callable else 'no longer '}available."
        self._shown.add(name)
        fields = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"The tool {name} is available: {json.dumps(fields, ensure_ascii=False)}"

    def define(self, tool: Tool) -> str:
        """Load a tool whose definition is in the history."""
        if tool.name in self._callable:
            self._callable[tool.name] = replace(tool, deferred=self._callable[tool.name].deferred)
        self._shown.discard(tool.name)
        self.offer(tool, defer_loading=True)
        return self.load(tool.name)

    def remove(self, name: str) -> str:
        """Make a tool uncallable, and return the text that tells the model so."""
        self._count_change()
        if tool := self._callable.pop(name, None):
            self._unloaded[name] = tool
        return f"The tool {name} is no longer available."

    @property
    def names(self) -> list[str]:
        return list(self._callable)

    def tools(self, choice: ToolChoice, allowed: Collection[str] | None = None) -> list[Tool]:
        """Return the callable tools, or those of them that `allowed_tools` names."""
        if isinstance(choice, NamedTool) and choice.name in self._unloaded:
            self.offer(replace(self._unloaded[choice.name], deferred=False))
        if not self._callable and self._hosted and choice != "none":
            raise only_hosted(self._hosted[0], "tools")
        tools = list(self._callable.values())
        if allowed is not None:
            for name in allowed:
                if name not in self._callable:
                    message = f"allowed_tools names {name[:64]!r}, which is not in tools."
                    raise invalid(f"{message} Add it there.", "tool_choice")
            tools = [tool for tool in tools if tool.name in allowed]
        # A template explains how to call tools only if its list has one.
        if all(tool.deferred for tool in tools):
            return [replace(tool, deferred=False) for tool in tools]
        return tools

    def _count_change(self) -> None:
        self._num_changes += 1
        if self._num_changes > _MAX_CHANGES:
            message = f"The history adds or removes a tool over {_MAX_CHANGES} times. Send less."
            raise invalid(message, "tools")


def only_hosted(kind: str, param: str) -> ApiError:
    """Return the error for a request that allows only tools that its vendor's servers run."""
    message = (
        f"This server lacks the built-in tool {kind[:40]!r}, and the request allows no other, so "
        "the model would answer from memory. Offer a function that the client runs."
    )
    return ApiError(400, "unsupported", message, param)

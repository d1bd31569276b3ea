"""The tools that a request offers. An agent with many defers most, and its conversation then names those it needs."""

from collections.abc import Sequence

from greenroom.chat.conversation import Tool
from greenroom.server.anthropic.protocol import CustomTool, NamedTool, ServerTool, ToolChange, unsupported_tool


class ToolList:
    """A template lists tools once, at its start. So a change goes into that list, and a sentence marks its place."""

    def __init__(self, tools: Sequence[CustomTool | ServerTool]) -> None:
        self._tools = [tool for tool in tools if isinstance(tool, CustomTool)]
        server_tools = [tool for tool in tools if isinstance(tool, ServerTool)]
        if server_tools and not self._tools:  # alone, such a tool is the point of the request
            raise unsupported_tool(server_tools[0].type, "tools[0]")
        self._hidden = {tool.name for tool in self._tools if tool.defer_loading}
        if any(tool.type.startswith("tool_search") for tool in server_tools):
            self._hidden.clear()  # nothing is left to find them

    @property
    def offered(self) -> list[Tool]:
        return [tool.to_tool(tool.input_schema) for tool in self._tools if tool.name not in self._hidden]

    def offer(self, name: str) -> str:
        self._hidden.discard(name)
        return f"The tool {name} is now available."

    def change(self, block: ToolChange) -> str:
        if isinstance(block.tool, NamedTool):
            name = block.tool.name
        else:
            name = block.tool.definition.name
            self._tools = [*(tool for tool in self._tools if tool.name != name), block.tool.definition]
        if block.type == "tool_addition":
            return self.offer(name)
        self._hidden.add(name)
        return f"The tool {name} is no longer available."

"""Tool calls that a grammar forces, so that any model makes them and their arguments validate.

The reply is one call a line, `{"name": NAME, "arguments": ARGUMENTS}`. The grammar allows no other
line break, so arguments can be passed on as they are written.
"""

import json
import re

from engine_core.frontend.chat.parts import Call, Part, Tool
from engine_core.proto.structured_outputs import StructuredOutputsParams

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


def call_grammar(tools: list[Tool], several: bool) -> StructuredOutputsParams:
    """Each schema is a grammar of its own, so that its references keep their meaning."""
    calls, schemas = [], []
    for index, tool in enumerate(tools):
        head = f'{{"name": {_to_json(tool.name)}, "arguments": '
        rule = f"tool_{index}_{re.sub('[^a-z0-9]', '_', tool.name.lower())}"  # errors name it
        calls.append(f'{_to_json(head)} {rule} "}}"')
        schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        schemas.append(f"{rule}: %json {_to_json(schema)}")
    start = r'start: call ("\n" call)*' if several else "start: call"
    return StructuredOutputsParams(
        grammar="\n".join([start, f"call: {' | '.join(calls)}", *schemas])
    )


class ForcedCallReader:
    def __init__(self) -> None:
        self._unread = ""
        self._in_arguments = False

    def read(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = []
        for index, line in enumerate(text.split("\n")):
            if index:
                self._unread, self._in_arguments = "", False
            self._unread += line
            name = None
            if not self._in_arguments and (head := _HEAD.match(self._unread)):
                name = json.loads(head[1])
                self._unread, self._in_arguments = self._unread[head.end() :], True
            if self._in_arguments:
                arguments = self._unread.removesuffix("}")  # that one may close the call
                self._unread = self._unread[len(arguments) :]
                if name is not None or arguments:
                    parts.append(Call(name, arguments))
        return parts


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

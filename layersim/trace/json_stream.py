"""Read the profiler's JSON one value at a time. The profiler escapes nothing, so not all of it is valid JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

CHUNK = 1 << 20
_LONGEST_VALUE = 1 << 26
_LONGEST_TOKEN = 16
"""The longest token that is not a string. An error this near a chunk's end may mean only that it was cut."""
_DECODE = json.JSONDecoder(strict=False).raw_decode
_SPACE = re.compile(r"\s*")
_DELIMITERS = frozenset(",:]}")

# Neither kind of string may run on into another event, or a damaged file would lose events silently.
_UNESCAPED = r'"((?:(?!"ph":|"ts":).)*?)"'
_STRING = re.compile(_UNESCAPED + r"(?=\s*[,\]}])", re.DOTALL)
_EVENT_NAME = re.compile(_UNESCAPED + r'(?=\s*,\s*"(?:ph|cat|id|pid|tid|ts|dur|args)":)', re.DOTALL)
"""A name may itself hold JSON, so only the event's next field ends it."""
_NO_NUMBER = re.compile(r"-?inf|-?nan|N/A")


class JsonStream:
    """The caller steps through the outer lists and objects. A truncated or damaged file raises ValueError."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        while True:
            self._at = self._after_space(self._at)
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def members(self, closing: str) -> Iterator[int]:
        """Stops before each member of an open list or object, for the caller to read it."""
        index = 0
        while not self.take(closing):
            if index:
                self._expect(",")
            yield index
            index += 1

    def fields(self) -> Iterator[str]:
        """Stops after each key of an open object, for the caller to read its value."""
        for _ in self.members("}"):
            key = str(self.value())
            self._expect(":")
            yield key

    def value(self, is_event: bool = False) -> Any:
        self.peek()
        while True:
            try:
                value, stop = _DECODE(self._text, self._at)
            except json.JSONDecodeError as error:
                stop = len(self._text) if error.msg.startswith("Unterminated string") else error.pos
            else:
                stop = self._after_space(stop)
                if self._text[stop : stop + 1] in _DELIMITERS:
                    self._at = stop
                    return value
            if stop + _LONGEST_TOKEN < len(self._text) or not self._read_on():
                return self._invalid_value(is_event)

    def _invalid_value(self, is_event: bool) -> Any:
        if self.take("{"):
            found = {}
            for key in self.fields():
                found[key] = self._match(_EVENT_NAME)[1] if is_event and key == "name" else self.value()
            return found
        if self.take("["):
            return [self.value() for _ in self.members("]")]
        if self.peek() == '"':
            return self._match(_STRING)[1]
        self._match(_NO_NUMBER)
        return None

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        self.peek()
        while not (found := pattern.match(self._text, self._at)):
            if not self._read_on():
                raise ValueError(pattern.pattern)
        self._at = found.end()
        return found

    def _expect(self, mark: str) -> None:
        if not self.take(mark):
            raise ValueError(mark)

    def _after_space(self, at: int) -> int:
        space = _SPACE.match(self._text, at)
        return space.end() if space else at

    def _read_on(self) -> bool:
        pending = len(self._text) - self._at
        more = self._file.read(max(CHUNK, pending)) if pending <= _LONGEST_VALUE else ""
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

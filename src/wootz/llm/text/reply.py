"""Splits a chat model's answer, as it comes, into thinking, content and tool calls."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from wootz.llm.text.call_syntax import OpenStringError
from wootz.llm.text.reply_formats import CallFormat, ReplyFormat
from wootz.llm.text.tool import Call, Tool, as_json


class Text(NamedTuple):
    kind: Literal["content", "reasoning"]
    text: str


Part = Text | Call


class ReplyReader:
    """Gives the same parts however the text is cut into pieces.

    A call is given whole, once it has parsed, so that one which does not parse can still be given as content.
    Only the marks are dropped, and the white space around them. A newline joins the text on their two sides.
    """

    def __init__(self, format: ReplyFormat, tools: Sequence[Tool] = ()) -> None:
        self._thinking, self._tools = format.thinking, {tool.name: tool for tool in tools}
        self._calls = calls = format.calls if tools else None
        self._openings = [mark.strip() for mark in (calls.opening, *calls.other_openings) if mark] if calls else []
        channels = format.channels
        self._headers = [channels.next_message, channels.final, *channels.others] if channels else []
        self._state = self._in_thought if format.starts_in_thought else self._in_content
        self._text = ""  # not yet read
        self._space = ""  # white space that is dropped if a mark follows it
        self._follows_mark = format.starts_in_thought
        self._kinds: set[str] = set()  # of the text so far
        self._has_ended = False
        self._opening, self._searched = "", 0  # of the call that is being read

    def add(self, text: str, *, is_last: bool = False) -> list[Part]:
        """Gives the parts that this piece settles."""
        self._text, self._has_ended = self._text + text, is_last
        parts: list[Part] = []
        before = None
        while (now := (len(self._text), self._state)) != before:
            parts += self._state()
            before = now
        if is_last and self._space:
            parts.append(Text("reasoning" if self._state == self._in_thought else "content", self._space))
        return parts

    def _in_thought(self) -> Iterator[Part]:
        assert self._thinking
        before, mark = self._take([self._thinking.closing])
        yield from self._say("reasoning", before)
        if mark:
            self._drop_space()
            self._state = self._in_content

    def _in_content(self) -> Iterator[Part]:
        if "content" not in self._kinds and (start := self._text.lstrip()):
            # Later on, these are ordinary text.
            thought = self._thinking.opening if self._thinking else ""
            if thought and start.startswith(thought):
                self._text, self._state = start.removeprefix(thought), self._in_thought
                return self._drop_space()
            if thought.startswith(start) and not self._has_ended:
                return
            if self._calls and not self._calls.opening and start.startswith("{"):
                self._opening, self._searched, self._state = "", 0, self._in_call
                return
        before, mark = self._take([*self._openings, *self._headers])
        yield from self._say("content", before)
        if mark in self._openings:
            self._opening, self._searched, self._state = mark, 0, self._in_call
        elif mark:
            self._drop_space()

    def _in_call(self) -> Iterator[Part]:
        assert self._calls
        closing = self._calls.closing.strip()
        ends = [closing] if closing else [*self._openings, *self._headers]
        at, mark = _first(self._text, ends, self._searched)
        while mark or self._has_ended:
            body = self._text[:at]
            try:
                calls, rest = self._read(self._calls, body, is_closed=bool(mark))
            except (ValueError, RecursionError) as error:
                if mark and isinstance(error, OpenStringError):
                    self._searched = at + len(mark)
                    at, mark = _first(self._text, ends, self._searched)
                    continue
                yield from self._say("content", self._opening + body)
                self._text = self._text[at:]
            else:
                self._drop_space()
                yield from calls
                yield from self._say("content", rest)
                self._text = self._text[at + len(mark) if closing else at :]
            self._state = self._in_content
            return
        self._searched = max(self._searched, len(self._text) - max(map(len, ends)))

    def _read(self, format: CallFormat, body: str, is_closed: bool) -> tuple[list[Call], str]:
        if not (is_closed or format.syntax.shows_its_end):
            raise ValueError("more arguments may have been cut off")
        calls, rest = format.syntax.read(body, self._tools)
        if not calls or not all(type(name) is str and name in self._tools and type(it) is dict for name, it in calls):
            raise ValueError("not a call of a tool")
        return [Call(name, as_json(arguments)) for name, arguments in calls], rest

    def _take(self, marks: list[str]) -> tuple[str, str]:
        """Takes the text before the first of these marks, and that mark. Without one, it leaves what may begin one."""
        text = self._text
        at, mark = _first(text, marks)
        if not mark and not self._has_ended:
            starts = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
            at = next((start for start in starts if any(each.startswith(text[start:]) for each in marks)), at)
        self._text = text[at + len(mark) :]
        return text[:at], mark

    def _say(self, kind: Literal["content", "reasoning"], text: str) -> Iterator[Text]:
        text = text.lstrip() if self._follows_mark else self._space + text
        said = text.rstrip() if self._thinking or self._calls else text
        self._space = text[len(said) :]
        if said:
            yield Text(kind, f"\n{said}" if self._follows_mark and kind in self._kinds else said)
            self._follows_mark = False
            self._kinds.add(kind)

    def _drop_space(self) -> None:
        self._space, self._follows_mark = "", True


def _first(text: str, marks: list[str], start: int = 0) -> tuple[int, str]:
    """Gives the first of these marks and its place, or else none at the end of the text."""
    return min(((at, mark) for mark in marks if (at := text.find(mark, start)) >= 0), default=(len(text), ""))

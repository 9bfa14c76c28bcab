"""Which pages hold a sequence's state, and which of them it shares. This is only bookkeeping: it holds no array.

There is a pool for each window that Paged state has, and one for Recurrent state, whose pages are called slots.
Whatever has several users, or a label, is copied before it is overwritten. So a snapshot is one more user of a slot.
"""

import array
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from wootz.core.sizes import ceil_div
from wootz.llm.engine.pool import Label, Pool, Size

Window = int | None
Entry = TypeVar("Entry")
ABSENT = -1  # stands in a table for a page that has left the window
MOST_SNAPSHOTS = 4  # of one table


class Layout(NamedTuple):
    page: int  # tokens
    chunk: int  # the most new tokens of a table in one pass. A window keeps so many more, to go back by.
    pages: Mapping[Window, Size]
    slots: Size | None

    def pages_for(self, window: Window, tokens: int) -> int:
        """Count the most pages that a table takes on its way to this length."""
        whole = ceil_div(tokens, self.page)
        return whole if window is None else min(whole, ceil_div(window - 1 + self.chunk, self.page) + 1)

    def longest(self, context: int) -> int:
        """Give the most tokens that one table can reach."""
        short = [size for window, size in self.pages.items() if self.pages_for(window, context) > size.capacity]
        return min((size.capacity * self.page for size in short), default=context)


@dataclass(eq=False)
class Table:
    """The pages of one sequence."""

    pages: dict[Window, list[int]]
    length: int = 0  # of the sequence whose state they hold
    slot: int | None = None
    is_in_pass: bool = False  # from `reserve` to `advance`, when the slot may hold anything
    snapshots: dict[int, int] = field(default_factory=dict)  # slots, by the length at which they were taken
    digests: list[bytes] = field(default_factory=lambda: [b""])  # of all before each page, as far as it is published


class Copy(NamedTuple):
    pool: Pool
    source: int | None  # None gives zeros
    target: int


class Match(NamedTuple):
    table: Table
    branch: int  # how far the pages alone would have matched, had there been a snapshot


class _Found(NamedTuple):
    page: int
    tokens: int  # how many match


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class Cache:
    def __init__(self, layout: Layout) -> None:
        self.layout, self._page = layout, layout.page
        self.pools = {window: Pool(size) for window, size in layout.pages.items()}
        self.slots = Pool(layout.slots) if layout.slots else None
        self.copies: list[Copy] = []  # to be made, in order, before the next pass

    def new_table(self) -> Table:
        return Table({window: [] for window in self.pools})

    def fork(self, table: Table) -> Table:
        twin = Table({window: list(pages) for window, pages in table.pages.items()}, table.length, table.slot)
        twin.is_in_pass, twin.snapshots, twin.digests = table.is_in_pass, dict(table.snapshots), list(table.digests)
        for pool, page in self.held(twin):
            pool.share(page)
        return twin

    def held(self, table: Table) -> Iterator[tuple[Pool, int]]:
        """Yield each use that a table makes of a pool. Later pages come first, since they are worth less."""
        for window, pages in table.pages.items():
            yield from ((self.pools[window], page) for page in reversed(pages) if page != ABSENT)
        if self.slots:
            yield from ((self.slots, slot) for slot in (*table.snapshots.values(), table.slot) if slot is not None)

    def clear(self, table: Table) -> None:
        """Release all that a table holds, which leaves it empty."""
        for pool, page in self.held(table):
            pool.release(page)
        table.pages, table.slot, table.snapshots = {window: [] for window in self.pools}, None, {}
        table.length, table.is_in_pass, table.digests = 0, False, [b""]

    def has_room(self, table: Table, length: int) -> bool:
        """Tell whether a table could now grow to this length, a chunk at a time."""
        for window, pages in table.pages.items():
            pool = self.pools[window]
            lacking = self.layout.pages_for(window, length) - len(pages) + pages.count(ABSENT)
            if lacking + self._shares_end(table, window) > pool.available:
                return False
        return not self.slots or self.slots.available > 0 or self._owns_slot(table)

    def reserve(self, table: Table, count: int) -> bool:
        """Make a table ready for a pass that adds so many tokens, or tell that the pools lack the pages."""
        end, offset = table.length + count, table.length % self._page
        lacking = ceil_div(end, self._page) - ceil_div(table.length, self._page)
        for window, pool in self.pools.items():
            if window is not None:
                self._slide(table.pages[window], window, end)
            if lacking + self._shares_end(table, window) > pool.available:
                return False
        if self.slots and not self.slots.available and not self._owns_slot(table):
            return False
        table.is_in_pass = True
        for window, pages in table.pages.items():
            pool = self.pools[window]
            if offset:
                pages[-1] = self._writable(pool, pages[-1], offset, spare=pool.available - lacking)
            for _ in range(lacking):
                pages.append(pool.take())
        if self.slots and table.slot is not None:
            table.slot = self._writable(self.slots, table.slot, 0, spare=self.slots.available)
        elif self.slots:
            table.slot = self.slots.take()
            self.copies.append(Copy(self.slots, None, table.slot))
        return True

    def advance(self, table: Table, count: int) -> None:
        """Note that the pass has run."""
        table.length, table.is_in_pass = table.length + count, False

    def rewind(self, table: Table, length: int) -> None:
        """Cut a table to at most this length, and undo any pass that has not ended.

        It may end up shorter: recurrent state goes back to a snapshot, and a window only as far as it has pages.
        """
        length = min(length, table.length)
        if length == table.length and not table.is_in_pass:
            return
        if self.slots:
            self.forget_snapshots(table, after=length)
            length = max(table.snapshots, default=0)
        if not length or any(ABSENT in self._seen(pages, window, length) for window, pages in table.pages.items()):
            self.clear(table)
            return
        if self.slots and table.slot is not None:
            self.slots.release(table.slot)
            table.slot = self.slots.share(table.snapshots[length])
        for window, pages in table.pages.items():
            while len(pages) > ceil_div(length, self._page):
                self.pools[window].release(pages.pop())
        del table.digests[length // self._page + 1 :]
        table.length, table.is_in_pass = length, False

    def snapshot(self, table: Table) -> None:
        """Keep the recurrent state of this length to rewind to. Of older snapshots, ever fewer are kept."""
        if not self.slots or table.slot is None or table.length in table.snapshots:
            return
        if len(table.snapshots) == MOST_SNAPSHOTS:
            marks = [0, *sorted(table.snapshots), table.length]
            # The one goes that leaves the smallest gap for its distance from the end.
            index = min(range(1, len(marks) - 1), key=lambda i: (marks[i + 1] - marks[i - 1]) / (marks[-1] - marks[i]))
            self.slots.release(table.snapshots.pop(marks[index]))
        table.snapshots[table.length] = self.slots.share(table.slot)

    def forget_snapshots(self, table: Table, after: int = 0) -> None:
        if self.slots:
            for length in [length for length in table.snapshots if length > after]:
                self.slots.release(table.snapshots.pop(length))

    def publish(self, table: Table, ids: Sequence[int], *, with_end: bool) -> None:
        """Let `match` find the table's full pages, and if asked, a last page in part and the recurrent state too."""

        def label(index: int) -> Label:
            tokens = ids[index * self._page : min((index + 1) * self._page, table.length)]
            label = Label(table.digests[index], tuple(tokens))
            for window, pages in table.pages.items():
                if pages[index] != ABSENT:
                    self.pools[window].label(pages[index], label)
            return label

        for index in range(len(table.digests) - 1, table.length // self._page):
            table.digests.append(_digest(label(index)))
        if with_end and table.length:
            last = label((table.length - 1) // self._page)
            if self.slots and table.slot is not None and not table.is_in_pass:
                self.slots.label(table.slot, last)

    def match(self, ids: Sequence[int]) -> Match:
        """Make a table of the longest beginning of `ids` whose state is all there."""
        labels, digests = [], [b""]
        for start in range(0, len(ids), self._page):
            labels.append(Label(digests[-1], tuple(ids[start : start + self._page])))
            digests.append(_digest(labels[-1]))
        found = {window: [_closest(pool, label) for label in labels] for window, pool in self.pools.items()}

        def has_pages(length: int) -> bool:
            last, rest = divmod(length - 1, self._page)
            return all(
                own[last].tokens > rest and all(each.tokens == self._page for each in self._seen(own, w, length)[:-1])
                for w, own in found.items()
            )

        common = [min((own[index].tokens for own in found.values()), default=0) for index in range(len(labels))]
        lengths = [index * self._page + tokens for index, tokens in enumerate(common) if tokens]
        length = branch = next(filter(has_pages, reversed(lengths)), 0)
        table = self.new_table()
        if self.slots:
            snapshots = {
                index * self._page + len(tokens): slot
                for index, label in enumerate(labels)
                for tokens, slot in self.slots.after(label.before).items()
                if tokens == label.tokens[: len(tokens)]
            }
            if length := next(filter(has_pages, sorted(snapshots, reverse=True)), 0):
                table.slot = self.slots.share(snapshots[length])
        table.length, table.digests = length, digests[: length // self._page + 1]
        for window, own in found.items():
            seen = [self.pools[window].share(each.page) for each in self._seen(own, window, length)]
            table.pages[window] = [ABSENT] * (ceil_div(length, self._page) - len(seen)) + seen
        return Match(table, branch)

    def _seen(self, entries: list[Entry], window: Window, length: int) -> list[Entry]:
        """Give the entries of the pages that a table of this length needs to go on: at least its last."""
        first = 0 if window is None else max(0, length - max(window - 1, 1)) // self._page
        return entries[first : ceil_div(length, self._page)]

    def _slide(self, pages: list[int], window: int, end: int) -> None:
        """Release the pages that lie a chunk behind the window of the token before `end`."""
        index = (end - self.layout.chunk - max(window - 1, 1)) // self._page
        while index > 0 and pages[index - 1] != ABSENT:
            index -= 1
            self.pools[window].release(pages[index])
            pages[index] = ABSENT

    def _shares_end(self, table: Table, window: Window) -> int:
        """Count the last page if it is partly filled and others use it: it has to be copied."""
        return 1 if table.length % self._page and self.pools[window].is_shared(table.pages[window][-1]) else 0

    def _owns_slot(self, table: Table) -> bool:
        return self.slots is not None and table.slot is not None and not self.slots.is_shared(table.slot)

    def _writable(self, pool: Pool, page: int, offset: int, spare: int) -> int:
        """Give the page or a copy, to be written from `offset` on. Without a spare page, its label has to go."""
        if not pool.is_shared(page):
            if pool.labelled_tokens(page) <= offset:
                return page
            if not spare:
                pool.unlabel(page)
                return page
        copy = pool.take()
        self.copies.append(Copy(pool, page, copy))
        pool.release(page)
        return copy


def _digest(label: Label) -> bytes:
    """Sum up all tokens so far. A hash that could be made to collide would let a prompt take another's state."""
    return hashlib.blake2b(label.before + array.array("q", label.tokens).tobytes(), digest_size=32).digest()


def _closest(pool: Pool, label: Label) -> _Found:
    candidates = pool.after(label.before)
    if label.tokens in candidates:
        return _Found(candidates[label.tokens], len(label.tokens))
    found = (_Found(page, common_length(tokens, label.tokens)) for tokens, page in candidates.items())
    return max(found, key=lambda each: each.tokens, default=_Found(ABSENT, 0))

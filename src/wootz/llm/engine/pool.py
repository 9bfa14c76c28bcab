"""Hands out the numbers of pages, counts their users, and remembers what the unused ones hold."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple


class Label(NamedTuple):
    """Says which tokens a page holds the state of."""

    before: bytes  # a digest of all earlier pages' tokens
    tokens: tuple[int, ...]


class Size(NamedTuple):
    capacity: int  # pages
    retained: int  # with so many cached pages, the pool gives one of those up rather than grow


class Pool:
    """A page is in use, cached or free. A cached one has a label and no user. The least recently used goes first."""

    def __init__(self, size: Size) -> None:
        self.capacity, self.retained = size
        self.extent = 0  # pages from this number on have never been handed out
        self._users: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        self._labels: dict[int, Label] = {}
        self._index: dict[bytes, dict[tuple[int, ...], int]] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def take(self) -> int:
        """Give a page without a label to its first user. One has to be available."""
        if self._free:
            page = self._free.pop()
        elif self._cached and (self.cached >= self.retained or self.extent == self.capacity):
            page, _ = self._cached.popitem(last=False)
            self.unlabel(page)
        else:
            assert self.extent < self.capacity
            page, self.extent = self.extent, self.extent + 1
        self._users[page] = 1
        return page

    def share(self, page: int) -> int:
        """Add a user to a page that is in use or cached."""
        self._cached.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        del self._users[page]
        if page in self._labels:
            self._cached[page] = None
        else:
            self._free.append(page)

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def labelled_tokens(self, page: int) -> int:
        return len(self._labels[page].tokens) if page in self._labels else 0

    def label(self, page: int, label: Label) -> None:
        """Let others find a page that is in use, unless its label says more already, or another page has this one."""
        if len(label.tokens) > self.labelled_tokens(page) and label.tokens not in self.after(label.before):
            self.unlabel(page)
            self._labels[page] = label
            self._index.setdefault(label.before, {})[label.tokens] = page

    def unlabel(self, page: int) -> None:
        if label := self._labels.pop(page, None):
            del self._index[label.before][label.tokens]
            if not self._index[label.before]:
                del self._index[label.before]

    def after(self, before: bytes) -> Mapping[tuple[int, ...], int]:
        """Give the pages that follow this digest, by their tokens."""
        return self._index.get(before, {})

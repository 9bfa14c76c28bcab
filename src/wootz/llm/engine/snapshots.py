"""Copies of a sequence's recurrent state, from which it can compute forward again: that state cannot be cut back."""

from collections.abc import Sequence

import wootz as wz
from wootz.core.arrays import Array

MOST = 4  # snapshots of one sequence
SPACING = 64  # the fewest tokens from one to the next, so that a decode step seldom pays for a copy


class Snapshots:
    """The newest are kept, and ever fewer of the older ones. An interrupt loses at most the one being written."""

    def __init__(self, live: Sequence[Array], device: str) -> None:
        self._live, self._device = live, device
        self._kept: dict[int, list[Array]] = {}  # by the length of the sequence
        self._spare: list[list[Array]] = []

    def before_pass(self, length: int, coming: int) -> None:
        """Save the live state if the coming tokens would leave the newest snapshot far behind."""
        if length + coming - self.newest() > SPACING:
            self.save(length)

    def save(self, length: int) -> None:
        """Copy the live state, which is that of `length` tokens."""
        if not self._live or length == self.newest():
            return
        if len(self._kept) == MOST:
            self._spare.append(self._kept.pop(self._least_useful(length)))
        copies = self._spare.pop() if self._spare else [wz.zeros(x.shape, x.dtype, self._device) for x in self._live]
        for array, copy in zip(self._live, copies, strict=True):
            wz.copy(array, out=copy)
        self._kept[length] = copies

    def forget_after(self, length: int) -> None:
        for later in [each for each in self._kept if each > length]:
            self._spare.append(self._kept.pop(later))

    def newest(self) -> int:
        """Give the length at the newest snapshot, or 0 without any."""
        return max(self._kept, default=0)

    def restore(self) -> None:
        """Make the newest snapshot the live state."""
        for copy, array in zip(self._kept[self.newest()], self._live, strict=True):
            wz.copy(copy, out=array)

    def _least_useful(self, length: int) -> int:
        """Find the one that leaves the smallest gap for its distance from the end."""
        marks = [0, *sorted(self._kept), length]
        return marks[min(range(1, len(marks) - 1), key=lambda i: (marks[i + 1] - marks[i - 1]) / (length - marks[i]))]

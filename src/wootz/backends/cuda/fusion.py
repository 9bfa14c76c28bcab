"""In a graph, a `rope` and the `write_kv` after it become one launch. In a decode step each is all latency."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wootz.backends.cuda.program import Kernel, Launch
from wootz.core.device import DeviceArray
from wootz.core.spec import Spec

_THREADS = 512


class Node(NamedTuple):
    launch: Launch
    addresses: list[int]  # by slot
    arrays: list[Any]  # the call's operands that are on the device, if this is its only launch


def fused(nodes: Sequence[Node]) -> Iterator[Node]:
    remaining = list(reversed(nodes))
    while remaining:
        node = remaining.pop()
        yield joined(node, remaining.pop()) if remaining and _can_join(node, remaining[-1]) else node


def joined(rope: Node, write: Node) -> Node:
    kernel = Kernel("cache", "rope_and_write_kv", rope.launch.kernel.variant + write.launch.kernel.variant)
    arguments = *_placed(rope.launch.arguments, rope.addresses), *_placed(write.launch.arguments, write.addresses)
    return Node(Launch(kernel, write.launch.grid, (_THREADS, 1), arguments), [0], [])


def _can_join(rope: Node, write: Node) -> bool:
    """A block then does both for one token, so no token may read what another writes."""
    if [node.launch.kernel.name for node in (rope, write) if node.arrays] != ["rope", "write_kv"]:
        return False
    turned, (k, v, *others) = rope.arrays[-1], write.arrays
    if turned.ndim != 3 or len(turned) != len(k) or any(_may_overlap(a, b) for a in rope.arrays for b in others):
        return False
    return all(not _may_overlap(turned, new) or _keep_tokens_apart(turned, new) for new in (k, v))


def _may_overlap(a: DeviceArray, b: DeviceArray) -> bool:
    return np.may_share_memory(a._ghost(), b._ghost())


def _keep_tokens_apart(a: DeviceArray, b: DeviceArray) -> bool:
    """Tells whether each token of both lies within its own row of one buffer."""
    ends = [end for array in (a, b) for end in np.lib.array_utils.byte_bounds(array[0]._ghost())]
    return len(a) == 1 or (a.strides[0] == b.strides[0] and max(ends) - min(ends) <= abs(a.strides[0]))


def _placed(argument: Any, addresses: Sequence[int]) -> Any:
    """Returns the argument with each array's whole address as its offset into slot 0."""
    if isinstance(argument, Spec):
        return replace(argument, slot=0, offset=addresses[argument.slot] + argument.offset)
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(_placed(field, addresses) for field in argument)
    return argument

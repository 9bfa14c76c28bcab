"""On CUDA a call becomes a list of launches. It holds no address, and planning it needs no GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from wootz.backends.gpu.temporaries import Temporaries
from wootz.backends.sizes import power_of_two
from wootz.core.dtypes import int32
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

WARP = 32
MAX_GRID_X = 2**31 - 1
COUNTERS, MAX_COUNTERS = -3, 1 << 16  # their slot, and how many a launch may have
MAX_SHARED = 99 << 10  # bytes for a block, on the least of the GPUs with tensor cores


class Traits(NamedTuple):
    """This is what planners know of a GPU."""

    architecture: int  # the compute capability, such as 90
    processors: int
    has_cublas: bool

    @property
    def has_tensor_cores(self) -> bool:
        """Tells whether it has those with asynchronous copies and bfloat16, which Turing's lack."""
        return self.architecture >= 80

    @property
    def has_warpgroups(self) -> bool:
        """Tells whether it has the instructions of hopper_ptx.cuh."""
        return self.architecture == 90


class Kernel(NamedTuple):
    file: str  # in `kernels`, without ".cu"
    name: str
    variant: tuple[str | int | bool, ...] = ()  # its template arguments

    def __str__(self) -> str:
        words = [str(value).lower() if isinstance(value, bool) else str(value) for value in self.variant]
        return f"{self.name}<{', '.join(words)}>" if words else self.name


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[Any, ...]  # as `arguments.encode` takes them
    shared: int = 0  # bytes of dynamic shared memory


class Gemm(NamedTuple):
    """This step has cuBLAS compute `out = x @ weight.T`."""

    x: Spec
    weight: Spec
    out: Spec
    workspace: Spec


class Program(Temporaries):
    def __init__(self, traits: Traits) -> None:
        super().__init__()
        self.traits = traits
        self.steps: dict[bool, list[Launch | Gemm]] = {False: [], True: []}  # by whether they are being captured
        self._modes: tuple[bool, ...] = (False, True)
        self.counter_bytes = 0

    def counters(self, count: int) -> Spec:
        """Returns words for `is_last_to_arrive`. All launches share them: each finds zeros, and leaves zeros."""
        assert count <= MAX_COUNTERS
        self.counter_bytes = max(self.counter_bytes, 4 * count)
        return Spec.dense((count,), int32, COUNTERS)

    def launch(
        self, kernel: Kernel, blocks: int, block: int | tuple[int, int], *arguments: Any, shared: int = 0
    ) -> None:
        if blocks:
            folds = ceil_div(blocks, MAX_GRID_X)
            shape = (block, 1) if isinstance(block, int) else block
            self.add(Launch(kernel, (ceil_div(blocks, folds), folds), shape, arguments, shared))

    def launch_threads(self, kernel: Kernel, threads: int, *arguments: Any) -> None:
        """Launches a kernel whose threads work alone."""
        block = min(256, round_up(max(threads, 1), WARP))
        self.launch(kernel, ceil_div(threads, block), block, *arguments)

    def launch_teams(self, kernel: Kernel, teams: int, size: int, *arguments: Any) -> None:
        """Launches a kernel of `Team<false>`, in which `size` adjacent threads share a row."""
        per_block = max(WARP // size, min(128 // size, power_of_two(teams)), 1)
        self.launch(kernel, ceil_div(teams, per_block), (size, per_block), *arguments)

    def launch_across(self, kernel: Kernel, teams: int, items: int, *arguments: Any) -> None:
        """Launches a kernel of `Team<true>`, in which each team has so many items."""
        self.launch(kernel, ceil_div(teams, WARP), (WARP, min(16, power_of_two(items))), *arguments)

    def team_size(self, teams: int, items: int, each: int, least: int, most: int) -> int:
        """Chooses the threads of a team: one for `each` so many items, or more while that leaves the GPU idle."""
        filling = min(items, self.traits.processors * 512 // teams)
        return min(most, power_of_two(max(ceil_div(items, each), filling, least)))

    def add(self, step: Launch | Gemm) -> None:
        for mode in self._modes:
            self.steps[mode].append(step)

    @contextlib.contextmanager
    def only(self, *, captured: bool) -> Iterator[None]:
        """The block's steps run only in a graph, or only outside one."""
        self._modes = (captured,)
        yield
        self._modes = (False, True)


def tile_bytes(rows: int, row_bytes: int) -> int:
    """Returns the size of a `Tile` of fragments.cuh."""
    return rows * (row_bytes + 16)

"""A call as a list of launches. It holds no address, and planning it needs no GPU."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from wootz.core.dtypes import DType
from wootz.core.spec import Shape, Spec

SCRATCH, SETTINGS = -1, -2  # slots after the operands': temporaries, and the settings that came from the host
WARP = 32
MAX_GRID_X = 2**31 - 1
MAX_SHARED = 99 << 10  # bytes for a block, on the least of the GPUs with tensor cores
_ALIGNMENT = 256  # of a temporary, as cuBLAS wants


class Traits(NamedTuple):
    """What planners know of a GPU."""

    architecture: int  # the compute capability, such as 90
    processors: int
    has_cublas: bool

    @property
    def has_tensor_cores(self) -> bool:
        """With asynchronous copies and bfloat16, which Turing's lack."""
        return self.architecture >= 80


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
    """`out = x @ weight.T` by cuBLAS."""

    x: Spec
    weight: Spec
    out: Spec
    workspace: Spec


class Program:
    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.scratch_bytes = self.settings_bytes = 0
        self.settings: list[tuple[int, int]] = []  # the slot of each, and its offset in SETTINGS
        self.steps: dict[bool, list[Launch | Gemm]] = {False: [], True: []}  # by whether they are being captured
        self._modes: tuple[bool, ...] = (False, True)

    def scratch(self, shape: Shape, dtype: DType) -> Spec:
        spec = Spec.dense(shape, dtype, SCRATCH, self.scratch_bytes)
        self.scratch_bytes += round_up(spec.size * dtype.itemsize, _ALIGNMENT)
        return spec

    def setting(self, spec: Spec) -> Spec:
        """The dense copy on the device of an operand in host memory."""
        self.settings.append((spec.slot, self.settings_bytes))
        self.settings_bytes += round_up(spec.size * spec.dtype.itemsize, 16)
        return replace(Spec.dense(spec.shape, spec.dtype, SETTINGS, self.settings[-1][1]), device=spec.device)

    def launch(
        self, kernel: Kernel, blocks: int, block: int | tuple[int, int], *arguments: Any, shared: int = 0
    ) -> None:
        if blocks:
            folds = divide_up(blocks, MAX_GRID_X)
            shape = (block, 1) if isinstance(block, int) else block
            self.add(Launch(kernel, (divide_up(blocks, folds), folds), shape, arguments, shared))

    def launch_threads(self, kernel: Kernel, threads: int, *arguments: Any) -> None:
        """For a kernel whose threads work alone."""
        block = min(256, round_up(max(threads, 1), WARP))
        self.launch(kernel, divide_up(threads, block), block, *arguments)

    def launch_teams(self, kernel: Kernel, teams: int, size: int, *arguments: Any) -> None:
        """For `Team<false>`."""
        per_block = max(WARP // size, min(128 // size, power_of_two(teams)), 1)
        self.launch(kernel, divide_up(teams, per_block), (size, per_block), *arguments)

    def launch_across(self, kernel: Kernel, teams: int, items: int, *arguments: Any) -> None:
        """For `Team<true>`, each with so many items."""
        self.launch(kernel, divide_up(teams, WARP), (WARP, min(16, power_of_two(items))), *arguments)

    def team_size(self, teams: int, items: int, each: int, least: int, most: int) -> int:
        """Threads for `items`: one for `each` so many, or more while that leaves the GPU idle."""
        filling = min(items, self.traits.processors * 512 // teams)
        return min(most, power_of_two(max(divide_up(items, each), filling, least)))

    def add(self, step: Launch | Gemm) -> None:
        for mode in self._modes:
            self.steps[mode].append(step)

    @contextlib.contextmanager
    def only(self, *, captured: bool) -> Iterator[None]:
        """The block's steps run only in a graph, or only outside one."""
        self._modes = (captured,)
        yield
        self._modes = (False, True)


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, step: int) -> int:
    return divide_up(size, step) * step


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def tile_bytes(rows: int, row_bytes: int) -> int:
    """Of a `Tile` of fragments.cuh."""
    return rows * (row_bytes + 16)


def count_rows(spec: Spec) -> int:
    return math.prod(spec.shape[:-1])

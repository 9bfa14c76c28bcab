"""This module finds each sequence's rows and state. In a replay, the indices may hold anything."""

from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import Int
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, fill_row, narrow_row, widen_row
from wootz.core.dtypes import float32, int64
from wootz.core.recurrent import count_sequences
from wootz.core.sizes import round_up
from wootz.core.spec import Spec

RUN = 64  # the tokens whose inputs are widened together, and then pass over each piece of a head's state
_NAN = float("nan")


class Sequences(Record):
    """Each of these has an entry for every sequence. One whose indices are invalid has no tokens."""

    starts: Pointer
    lengths: Pointer
    slots: Pointer


class _Sizes(Record):
    sequences: Int
    tokens: Int
    slots: Int
    heads: Int  # the rows of the output that a token has


@routine
def _fill_tokens(out: Rows, heads: int, start: int, stop: int, value: float) -> None:
    for r in range(start * heads, stop * heads):
        fill_row(out[r], value)


@routine
def _locate(
    first: int, last: int, q_lens: Row, slots: Row, sizes: _Sizes, owners: Pointer, found: Sequences, out: Rows
) -> None:
    """Also writes the rows of the output that no sequence will."""
    total, has_lengths = 0, True
    for i in range(sizes.sequences):
        length, slot = q_lens.integer(i, 1), slots.integer(i, i)
        has_lengths = has_lengths and 0 <= length <= sizes.tokens - total
        found.starts[i], found.lengths[i], found.slots[i] = total, length, slot
        total += length if has_lengths else 0
        if 0 <= slot < sizes.slots:
            owners[slot] = i
    for i in range(sizes.sequences):
        if 0 <= found.slots[i] < sizes.slots and owners[found.slots[i]] != i:
            owners[found.slots[i]] = -1  # it is shared
    for i in range(sizes.sequences):
        if not has_lengths:
            found.lengths[i] = 0
        elif not 0 <= found.slots[i] < sizes.slots or owners[found.slots[i]] != i:
            _fill_tokens(out, sizes.heads, found.starts[i], found.starts[i] + found.lengths[i], _NAN)
            found.lengths[i] = 0
    _fill_tokens(out, sizes.heads, total if has_lengths else 0, sizes.tokens, 0.0 if has_lengths else _NAN)


def locate(program: Program, q_lens: Spec | None, slots: Spec | None, state: Spec, out: Spec) -> tuple[Sequences, int]:
    """Adds the launch that reads the indices. Returns what it finds, and the number of sequences."""
    count, heads = count_sequences(out.shape[0], q_lens, slots), out.shape[1] if out.ndim == 3 else 1
    found = Sequences(*(program.temp(count, int64) for _ in range(3)))
    sizes = _Sizes(*map(variable, (count, out.shape[0], state.shape[0], heads)))
    program.launch(_locate, 1, 1, row(q_lens), row(slots), sizes, program.temp(state.shape[0], int64), found, rows(out))
    return found, count


class Matrices(Record):
    """A head's state is a matrix. Kernels work on it in place if it is dense and whole tiles, and else on a copy."""

    stored: Rows  # by slot, head and row
    copy: Pointer
    height: Int
    padded_height: Int
    pitch: Int  # of the matrix that a kernel gets
    is_direct: Int


def matrices(program: Program, state: Spec, tile_rows: int) -> Matrices:
    height, width = state.shape[2:]
    padded, pitch = round_up(height, tile_rows), round_up(width, PADDING)
    is_direct = (padded, pitch) == (height, width) and state.strides[2:] == (width * float32.itemsize, float32.itemsize)
    copy = program.scratch(0 if is_direct else padded * pitch)
    return Matrices(rows(state, 3), copy, *map(variable, (height, padded, pitch, is_direct)))


@traced
def _floats(first: Row) -> Pointer:
    return Pointer(first.address, float32)


@routine
def open_matrix(state: Matrices, slot: int, head: int) -> Pointer:
    if state.is_direct:
        return _floats(state.stored[slot, head, 0])
    for r in range(state.height):
        widen_row(state.stored[slot, head, r], state.copy + r * state.pitch)
    for i in range(state.height * state.pitch, state.padded_height * state.pitch):
        state.copy[i] = 0.0
    return state.copy


@routine
def close_matrix(state: Matrices, slot: int, head: int) -> None:
    if not state.is_direct:
        for r in range(state.height):
            narrow_row(state.copy + r * state.pitch, state.stored[slot, head, r])

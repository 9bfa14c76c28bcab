"""Attention takes one pass over the keys, with an online softmax.

Lengths are data, so a first launch (`jobs`) reads them and lists the work. A row is one head of one query. A sequence
with many rows for each KV head goes to `prefill`, and one with few to `decode`. Both give a row the same bits,
because they round the same operations in the same order:

- A score is four sums, of the channels that are 0, 1, 2 and 3 modulo 4, which are added as `(0 + 1) + (2 + 3)`.
- If an int8 row has one scale, that multiplies the key's scaled score, or the value's weight once it has been summed.
- Blocks of keys, and splits of whole blocks, start at fixed positions of the sequence. A hidden key adds zeros.
- A block's weights are four sums too, added as `(0 + 2) + (1 + 3)`: it is the same whichever key comes first.
- A split starts an empty softmax, and adds its weighted values one key after another.
- The splits are folded together in order, whether one thread has computed them all or not.
"""

from typing import Any

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.kernels.attention import decode, jobs, prefill, states
from wootz.backends.cpu.kernels.attention.problem import describe
from wootz.backends.cpu.program import Program


def attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.dense(**arguments))


def paged_attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.paged(**arguments))


def _plan(program: Program, call: AttentionCall) -> None:
    problem = describe(call)
    may_prefill = call.queries * call.group > jobs.DECODE_ROWS
    may_decode = call.group <= jobs.DECODE_ROWS if call.q_lens else not may_prefill
    lists, room = jobs.plan(program, call, problem)
    partials = states.new_states(program.temp, room, call)
    if may_prefill:
        prefill.plan(program, call, problem, lists.prefill, partials)
    if may_decode:
        decode.plan(program, call, problem, lists.decode, partials)
    if room:
        states.plan_merge(program, call, problem, lists.merges, partials)

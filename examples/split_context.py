"""Attention over a long context whose KV cache is split between two processes: `python examples/split_context.py`.

Each attends to its own half, and `merge_attention` joins the results. Only those cross between the processes, so the
traffic does not grow with the context.
"""

import os
import sys
import tempfile

import numpy as np
import torch
import torch.distributed

import wootz as wz

RANKS, TOKENS, PAGE = 2, 16384, 64
HEADS, KV_HEADS, DIM = 8, 2, 64


def cache_of(rank):
    """Stands in for the keys and values that a model has written on this rank."""
    shape = (2, TOKENS // RANKS // PAGE, PAGE, KV_HEADS, DIM)
    return np.random.default_rng(rank).standard_normal(shape, np.float32).astype(np.float16)


def attend(q, k_cache, v_cache, sinks):
    pages = len(k_cache)
    return wz.paged_attention(q, k_cache, v_cache, [np.arange(pages)], [pages * PAGE], sinks=sinks, return_lse=True)


def from_each_rank(array):
    arrays = [torch.empty(array.shape) for _ in range(RANKS)]
    torch.distributed.all_gather(arrays, torch.from_numpy(array))
    return [each.numpy() for each in arrays]


def run(rank, meeting):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    wz.set_num_threads(max(1, wz.get_num_threads() // RANKS))
    rng = np.random.default_rng(RANKS)
    q, sinks = 3 * rng.standard_normal((1, HEADS, DIM), np.float32), rng.uniform(8, 14, HEADS).astype(np.float32)

    own = attend(q, *cache_of(rank), sinks if rank == 0 else None)  # a sink has to count once
    outs, lses = map(from_each_rank, own)
    out, lse = wz.merge_attention(outs[0], lses[0], outs[1], lses[1])

    if rank == 0:
        whole_out, whole_lse = attend(q, *np.concatenate([cache_of(each) for each in range(RANKS)], 1), sinks)
        print("differences from one process:", np.abs(out - whole_out).max(), np.abs(lse - whole_lse).max())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (f"file://{scratch}/meeting",), RANKS)

"""The decoder of own_decoder.py, split between two processes: `python examples/tensor_parallel.py FOLDER 1 2 3`.

Each has half of the heads and of the MLP, so the number of KV heads has to be even. torch.distributed adds up their
updates; wootz itself distributes nothing.
"""

import os
import sys
import tempfile

import numpy as np
import torch
import torch.distributed
from own_decoder import Decoder

import wootz as wz

RANKS = 2
_AXES = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "gate_proj": 0, "up_proj": 0, "o_proj": 1, "down_proj": 1}


def total(update):
    torch.distributed.all_reduce(torch.from_numpy(update))  # in place, in the same memory
    return update


def run(rank, meeting, folder, ids):
    def shard(name, matrix):
        axis = _AXES.get(name.split(".")[-2])
        return matrix if axis is None else np.split(matrix, RANKS, axis)[rank]

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    wz.set_num_threads(max(1, wz.get_num_threads() // RANKS))
    tokens = Decoder(folder, shard=shard, total=total).generate(ids)
    if rank == 0:
        print(*tokens)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (f"file://{scratch}/meeting", sys.argv[1], [*map(int, sys.argv[2:])]), RANKS)

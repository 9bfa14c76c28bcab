"""A Mixtral whose experts are split between two processes: `python examples/expert_parallel.py FOLDER 1 2 3`.

Each holds half of the experts, and gives the others' id -1, for which `expert_linear` returns zeros. torch.distributed
adds up the results; wootz itself distributes nothing. Adding zeros is exact, so the tokens are a single process's.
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


class Mixtral(Decoder):
    def __init__(self, folder, rank):
        def shard(name, matrix):
            return matrix[:0] if ".experts." in name and int(name.split(".")[4]) % RANKS != rank else matrix

        super().__init__(folder, shard=shard)
        self.rank = rank
        for layer in range(self.config["num_hidden_layers"]):
            prefix = f"layers.{layer}.block_sparse_moe"
            for part in ("w1", "w2", "w3"):
                experts = range(rank, self.config["num_local_experts"], RANKS)
                own = [wz.dequantize(self.w.pop(f"{prefix}.experts.{expert}.{part}.weight")) for expert in experts]
                self.w[f"{prefix}.{part}.weight"] = wz.pack(np.stack(own))

    def mlp(self, h, w):
        ids, weights = wz.route(wz.linear(h, w["gate"]), self.config["num_experts_per_tok"])
        own = np.where(ids % RANKS == self.rank, ids // RANKS, -1)
        h = wz.silu_mul(wz.expert_linear(h, w["w1"], own), wz.expert_linear(h, w["w3"], own))
        results = wz.expert_linear(h, w["w2"], own)
        torch.distributed.all_reduce(torch.from_numpy(results))  # in place, in the same memory
        return wz.weighted_sum(results, weights)


def run(rank, meeting, folder, ids):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    wz.set_num_threads(max(1, wz.get_num_threads() // RANKS))
    tokens = Mixtral(folder, rank).generate(ids)
    if rank == 0:
        print(*tokens)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (f"file://{scratch}/meeting", sys.argv[1], [*map(int, sys.argv[2:])]), RANKS)

"""A fused op that wootz lacks: Mamba-2's gated RMSNorm. With `--time`, it races torch.compile."""

import sys

import numpy as np

import wootz as wz
from wootz import kernel as wk


@wk.op(x="..., N", gate="..., N", weight="N", out="..., N")
def gated_norm(x, gate, weight, *, eps=1e-6):
    y = x * gate / (1 + np.exp(-gate))
    return y / np.sqrt(np.mean(y * y, -1, keepdims=True) + eps) * weight


@wk.routine
def gated_norm_rows(first, last, x, gate, weight, eps, gated, out):
    for r in range(first, last):
        squares = wk.zeros(wk.WIDE)
        for i in range(0, x.width, wk.STEP):
            g = gate[r].load(i)
            y = x[r].load(i) * g / (1 + wk.exp(-g))
            gated.store(i, y)
            squares = wk.fma(y, y, squares)
        scale = 1 / wk.sqrt(wk.row_sum(squares) / x.width + eps)
        for i in range(0, x.width, wk.STEP):
            out[r].store(i, gated.load(i) * scale * weight.load(i))


@gated_norm.planner
def plan(program, x, gate, weight, out, eps):
    width = x.shape[-1]
    arguments = wk.rows(x), wk.rows(gate), wk.row(weight), eps, program.scratch(width), wk.rows(out)
    program.launch(gated_norm_rows, x.size // width, 16 * width, *arguments)


def check_and_capture():
    report = wz.testing.check(gated_norm, small=True)
    print(report)
    assert report.passed

    x, gate, weight = np.ones((4, 512), np.float32), np.ones((4, 512), np.float32), np.ones(512, np.float32)
    head = wz.pack(np.ones((8, 512), np.float32))
    with wz.capture() as graph:
        logits = wz.linear(gated_norm(x, gate, weight), head)
    x[1] = -1
    graph.replay()
    print(logits[:, 0].round())


def race():
    import torch

    def in_torch(x, gate, weight):
        y = x.float() * torch.nn.functional.silu(gate.float())
        return (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)

    torch.set_num_threads(wz.get_num_threads())
    compiled = torch.compile(in_torch, dynamic=False, fullgraph=True)
    for dtype in (torch.float32, torch.bfloat16):
        for rows in (1, 16, 512):
            x, gate, weight = (torch.randn(shape, dtype=dtype) for shape in [(rows, 4096), (rows, 4096), 4096])
            print(f"{rows:3} rows of {dtype}:", wz.bench.compare(gated_norm, compiled, x, gate, weight))


if __name__ == "__main__":
    race() if "--time" in sys.argv else check_and_capture()

"""A backend of one op. It takes the calls that it can, and the others go on down the chain."""

import numpy as np

import wootz as wz


def softcap(x, cap):
    return np.float32(cap) * np.tanh(x.astype(np.float32) / np.float32(cap))


wz.register_backend("mine", {"softcap": softcap})

x = np.linspace(-100, 100, 5, dtype=np.float32)
print("softcap runs on", wz.explain("softcap", x, 30.0).backend)
print("silu runs on", wz.explain("silu", x).backend)
print(wz.testing.check("softcap", "mine", small=True, case="widths").summary())

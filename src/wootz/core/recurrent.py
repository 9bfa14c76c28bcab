"""What the recurrent ops' definitions share with their kernels."""

from wootz.core.arrays import HostArray
from wootz.core.spec import Spec

NORM_EPS = 1e-6  # under the root by which `gated_delta_rule` divides q and k


def count_sequences(tokens: int, q_lens: Spec | HostArray | None, slots: Spec | HostArray | None) -> int:
    return next((given.shape[0] for given in (q_lens, slots) if given is not None), tokens)

"""The ops that read a weight matrix."""

from collections.abc import Collection
from typing import Any

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.weight import values
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
from wootz.ops.formulas import wide
from wootz.ops.weights import Weight


def linear(
    x: Array,
    weight: Array | Weight,
    bias: Array | None = None,
    *,
    activations: str = "exact",
    out_dtype: Any = None,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """`x[..., K] @ weight[N, K].T + bias[N]`, summed in float32 and rounded once.

    With a quantized weight, `activations="exact"` multiplies by its dequantized values, and `"int8"` also
    allows rounding x to 8 bits in blocks of 32, for speed. `"mxint8"` allows a block's scale to be a power of
    two, which is faster still. With any other weight, all three are exact.
    """
    return run(LINEAR, (x, weight, bias, out), (activations,), backend, out_dtype)


def embedding(
    table: Array | Weight, ids: Array, *, out_dtype: Any = None, out: Array | None = None, backend: Any = None
) -> Array:
    """The rows `table[ids]`, of shape `ids.shape + (K,)`, in the table's type; float32 if it is quantized."""
    return run(EMBEDDING, (table, ids, out), (), backend, out_dtype)


def check_activations(activations: Any) -> dict[str, Any]:
    return {"activations": require.choice("activations", activations, ("exact", "int8", "mxint8"))}


def _check_ids(final: Collection[str], table: HostArray | Weight, ids: HostArray) -> None:
    if "ids" in final:
        require.within("ids", ids, 0, table.shape[0] - 1, "the rows of table")


def _linear(x: HostArray, weight: HostArray | Weight, bias: HostArray | None, activations: str) -> HostArray:
    y = wide(x) @ wide(values(weight)).T
    return y if bias is None else y + wide(bias)


def _embedding(table: HostArray | Weight, ids: HostArray) -> HostArray:
    return formulas.rows(values(table), ids)


LINEAR = Op(
    linear,
    {"x": Input("..., K"), "weight": Input("N, K", may_be_weight=True), "bias": Input("N"), "out": Output("..., N")},
    _linear,
    check=check_activations,
)
EMBEDDING = Op(
    embedding,
    {"table": Input("N, K", may_be_weight=True), "ids": Input("...", INDICES, indexes="N"), "out": Output("..., K")},
    _embedding,
    check_values=_check_ids,
)

"""Takes the place of `apply_rotary_pos_emb`, which each model's file defines for itself, in several forms."""

import functools
import inspect
from typing import Any, Literal, NamedTuple

import torch

import wootz as wz
from wootz.torch.proofs import Draws, Function, Tensor, agree, outcome


class _Form(NamedTuple):
    repeats: Literal["halves", "neighbours", "nothing"]  # where its tables hold each angle a second time
    interleaved: bool

    def columns(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the table's angles, and their repetition."""
        if self.repeats == "halves":
            return table[..., : table.shape[-1] // 2], table[..., table.shape[-1] // 2 :]
        return (table[..., ::2], table[..., 1::2]) if self.repeats == "neighbours" else (table, table)

    def repeated(self, angles: Tensor) -> Tensor:
        if self.repeats == "halves":
            return torch.cat((angles, angles), -1)
        return angles.repeat_interleave(2, -1) if self.repeats == "neighbours" else angles


_FORMS = _Form("halves", False), _Form("nothing", False), _Form("halves", True), _Form("neighbours", True)


def replacement(original: Function) -> Function | None:
    """Returns a function on `wootz.rope` that is shown to equal the original, if there is one."""
    for form in _FORMS:
        for ours in _candidates(form, original):
            if _parameters(ours) == _parameters(original) and _is_equal(form, original, ours):
                return ours
    return None


def _parameters(function: Function) -> list[tuple[str, Any]]:
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def _candidates(form: _Form, original: Function) -> tuple[Function, Function]:
    def of_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        if not (_fits(form, q, cos, sin, unsqueeze_dim) and _fits(form, k, cos, sin, unsqueeze_dim)):
            return original(q, k, cos, sin, unsqueeze_dim)
        return _rotate(form, (q, k), cos, sin, unsqueeze_dim)

    def of_one(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        if not _fits(form, x, cos, sin, unsqueeze_dim):
            return original(x, cos, sin, unsqueeze_dim)
        return _rotate(form, (x,), cos, sin, unsqueeze_dim)[0]

    return of_both, of_one


def _fits(form: _Form, x: Tensor, cos: Tensor, sin: Tensor, heads_axis: int) -> bool:
    if not (x.ndim == 4 and cos.ndim == 3 and heads_axis in (1, 2) and x.dtype == cos.dtype == sin.dtype):
        return False
    return cos.numel() > 0 and _repeats(form, cos) and _repeats(form, sin)


def _repeats(form: _Form, table: Tensor) -> bool:
    """Tells whether the table holds each angle twice, as that of an image's patches does not. Layers share one."""
    if getattr(table, "_wootz_repeats", None) != form.repeats:
        if form.repeats != "nothing" and not torch.equal(*form.columns(table)):
            return False
        table._wootz_repeats = form.repeats
    return True


def _rotate(form: _Form, inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, heads_axis: int) -> tuple[Tensor, ...]:
    positions = _rows(cos.shape[0], cos.shape[1], cos.device)  # the model has looked up a row for each token
    cos, sin = (form.columns(table.flatten(0, 1))[0] for table in (cos, sin))
    turned = (wz.rope(x.transpose(heads_axis, 2), cos, sin, positions, interleaved=form.interleaved) for x in inputs)
    return tuple(x.transpose(heads_axis, 2) for x in turned)


@functools.lru_cache(maxsize=16)
def _rows(batch: int, tokens: int, device: Any) -> Tensor:
    return torch.arange(batch * tokens, device=device).view(batch, tokens)


def _is_equal(form: _Form, original: Function, ours: Function) -> bool:
    draw, count = Draws(), len(_parameters(ours)) - 3
    for heads_axis, pairs in ((1, 8), (2, 8), (1, 2)):
        tables = [form.repeated(draw(2, 3, pairs)) for _ in range(2)]
        arguments = (*(draw(2, 3, 4, 16).transpose(heads_axis, 2) for _ in range(count)), *tables, heads_axis)
        theirs = outcome(functools.partial(original, *arguments))
        is_never_partial = theirs is None and pairs == 2
        if not (is_never_partial or agree(theirs, outcome(functools.partial(ours, *arguments)))):
            return False
    return True

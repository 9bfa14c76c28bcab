"""Decides for each call of a patched model whether a recorded step can answer it."""

import inspect
import logging
import threading
from collections.abc import Hashable
from typing import Any

import torch

from wootz.core.arrays import HostArray, to_torch
from wootz.core.tensors import borrow, is_followed
from wootz.dispatch.state import CHAIN, current_intercept, innermost
from wootz.torch import attention, threads
from wootz.torch.replay import tape
from wootz.torch.replay.mirror import Mirror, layout_of
from wootz.torch.replay.stand_ins import NotReplayable, Padding
from wootz.torch.replay.watch import Watch

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_MOST_STEPS, _MOST_FREE = 8, 2  # the recordings that are kept, and those of them that no cache is using
# A recording takes as long as several eager steps. Each call earns one credit, so no pattern of calls can be much
# slower than it is eagerly.
_PRICE, _MOST_CREDIT = 32, 128


def forward(model: Any, /, *arguments: Any, **options: Any) -> Any:
    if not torch.compiler.is_compiling() and (call := _Call.of(model, arguments, options)):
        output = model.wootz_decoder.step(model, call)
        if output is not None:
            return output
    return type(model).forward(model, *arguments, **options)


class _Call:
    """The arguments of a call that adds one token to each sequence of a cache."""

    @classmethod
    def of(cls, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> "_Call | None":
        name = next((name for name in _CACHE_NAMES if options.get(name) is not None), None)
        if name is None or len(arguments) > 1 or (arguments and "input_ids" in options):
            return None
        if arguments:
            options = options | {model.main_input_name: arguments[0]}
        x = options.get("inputs_embeds") if options.get("input_ids") is None else options["input_ids"]
        return cls(name, options) if isinstance(x, torch.Tensor) and x.ndim > 1 and x.shape[1] == 1 else None

    def __init__(self, cache_name: str, options: dict[str, Any]) -> None:
        self.cache_name, self.options = cache_name, dict(options)
        self.cache, self._mask = self.options.pop(cache_name), self.options.pop("attention_mask", None)

    def require_plain_cache(self) -> None:
        kind = type(self.cache)
        if (kind.__module__, kind.__name__) != ("transformers.cache_utils", "DynamicCache") or self.cache.offloading:
            raise NotReplayable("its cache is not a plain DynamicCache")

    def padding(self) -> HostArray | None:
        """Returns the 2D mask, unless it hides nothing."""
        if self._mask is None:
            return None
        if type(self._mask) is not torch.Tensor or self._mask.ndim != 2 or not self._mask.is_cpu:
            raise NotReplayable("attention_mask is not a 2D tensor in host memory")
        mask = borrow("attention_mask", self._mask)
        return None if mask.all() and mask.shape[1] == self.cache.get_seq_length() + 1 else mask

    def signature(self, is_padded: bool) -> Hashable:
        """Describes all that a recording depends on, but for the model and the cache's layout."""
        if (
            is_followed()
            or current_intercept()
            or torch.is_autocast_enabled("cpu")
            or torch._C._len_torch_function_stack()
        ):
            raise NotReplayable("it is called under a tracer, a mode of torch's or autocast")
        parts: list[Hashable] = [self.cache_name, is_padded, innermost(CHAIN).value]
        for name, value in self.options.items():
            if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
                parts.append((name, value.shape, value.dtype))
            elif value is None or (isinstance(value, int) and not (value and name.startswith("output_"))):
                parts.append((name, value))
            else:
                raise NotReplayable(f"it is called with {name}")
        return tuple(parts)


class _Step:
    """One recording, with the memory that it reads and writes."""

    def __init__(self, model: Any, call: _Call, signature: Hashable, layout: Hashable, is_padded: bool) -> None:
        self.signature, self.layout, self.mirror = signature, layout, Mirror(call.cache)
        inputs = {name: x.clone() for name, x in call.options.items() if isinstance(x, torch.Tensor)}
        twin, state = self.mirror.stand_in(call.cache)
        options = call.options | inputs | {call.cache_name: twin}
        if is_padded:
            options["attention_mask"] = Padding()
        self.tape, output = tape.record(lambda: type(model).forward(model, **_with_masks(model, options)), state)
        self.mirror.require_whole_step(twin)
        self._kind = type(output)
        fields = dict(output) if isinstance(output, dict) else {f"output {i}": x for i, x in enumerate(output)}
        if any(not isinstance(x, torch.Tensor) and x is not twin for x in fields.values()):
            raise NotReplayable("it returns more than tensors and its cache")
        self._inputs = {name: borrow(name, x) for name, x in inputs.items()}
        self._fields = {name: None if x is twin else borrow(name, x) for name, x in fields.items()}

    def run(self, call: _Call, padding: HostArray | None) -> Any:
        for name, array in self._inputs.items():
            array[...] = borrow(name, call.options[name])
        if not self.mirror.prepare(call.cache, padding):
            raise NotReplayable("attention_mask needs a column for each token of the cache, and one more")
        if not (threads.alone(self.tape.replay) if self.tape.calls_torch else self.tape.replay()):
            return None
        self.mirror.advance(call.cache)
        fields = {name: call.cache if x is None else to_torch(x.copy()) for name, x in self._fields.items()}
        return tuple(fields.values()) if self._kind is tuple else self._kind(**fields)


def _with_masks(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Makes the masks of a model that takes images beforehand, as `generate` does for a static cache.

    Left to itself, it may pad a table of the images' places to the length of the cache, even where there are none.
    """
    make = getattr(model, "create_masks_for_generate", None)
    if make is None or "mm_token_type_ids" not in inspect.signature(make).parameters:
        return options
    cache = next(options[name] for name in _CACHE_NAMES if options.get(name) is not None)
    x = options["inputs_embeds"] if options.get("input_ids") is None else options["input_ids"]
    others = (options.get("attention_mask"), cache, options.get("position_ids"))
    like = torch.empty(len(x), 1, 0, dtype=model.dtype)
    masks = make(model.config, like, *others, mm_token_type_ids=options.get("mm_token_type_ids"))
    return options | {"attention_mask": masks}


class Decoder:
    """`model.wootz_decoder` keeps a model's recordings. A copy or a pickle of it starts afresh."""

    def __init__(self) -> None:
        self.replays = 0  # the steps that recordings have answered
        self.obstacle: str | None = None  # why the last decode step ran eagerly, if it did
        self._lock = threading.Lock()
        self._watch: Watch | None = None
        self._steps: list[_Step] = []  # the one that ran last comes first
        self._refused: dict[Hashable, str] = {}
        self._credit = _MOST_CREDIT

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Decoder, ()

    def __repr__(self) -> str:
        return f"Decoder(replays={self.replays}, obstacle={self.obstacle!r})"

    def step(self, model: Any, call: _Call) -> Any:
        """Returns the call's output, or None if the cache is as it was and the model has to run."""
        if self._lock.locked():  # by another thread, which may not even exist after a fork
            return None
        with self._lock:
            try:
                output = self._step(model, call)
            except NotReplayable as reason:
                if self.obstacle != str(reason):
                    logging.getLogger("wootz").info("patch: a decode step runs eagerly, as %s", reason)
                self.obstacle = str(reason)
                return None
            self.replays, self.obstacle = self.replays + 1, None
            return output

    def _step(self, model: Any, call: _Call) -> Any:
        self._credit = min(self._credit + 1, _MOST_CREDIT)
        watch = self._start_afresh(model) if self._watch is None or self._watch.has_changed() else self._watch
        watch.require_no_hooks()
        call.require_plain_cache()
        padding = call.padding()
        signature = call.signature(padding is not None)
        step = next((x for x in self._steps if x.signature == signature and x.mirror.holds(call.cache)), None)
        if step is None:
            watch = self._start_afresh(model) if watch.has_other_code() else watch
            with torch.inference_mode(False), torch.no_grad():  # or the cache could not be written outside that mode
                step = threads.alone(self._take_over, model, call, signature, padding is not None, watch)
        if step is not self._steps[0]:
            self._steps.sort(key=lambda each: each is not step)
        if (output := step.run(call, padding)) is None:
            self._steps.remove(step)
            raise NotReplayable("its code takes another branch than when it was recorded")
        return output

    def _start_afresh(self, model: Any) -> Watch:
        self._watch, self._steps, self._refused = Watch(model), [], {}
        return self._watch

    def _take_over(self, model: Any, call: _Call, signature: Hashable, is_padded: bool, watch: Watch) -> _Step:
        """Loads the cache into a recording that no other is using, or into a new one."""
        layout = layout_of(call.cache)
        if reason := self._refused.get((signature, layout)):
            raise NotReplayable(reason)
        free = [step for step in self._steps if step.mirror.is_free]
        alike = (step for step in free if (step.signature, step.layout) == (signature, layout))
        if (step := next((step for step in alike if step.mirror.has_room_for(call.cache)), None)) is None:
            if self._credit < _PRICE:
                raise NotReplayable("it has been recorded too often of late")
            try:
                step = _record(model, call, signature, layout, is_padded, watch)
            except NotReplayable as reason:
                self._refused[signature, layout] = str(reason)
                raise
            finally:
                self._credit -= _PRICE
            self._steps = [step, *(each for each in self._steps if each not in free[_MOST_FREE - 1 :])][:_MOST_STEPS]
        step.mirror.load(call.cache)
        return step


def _record(model: Any, call: _Call, signature: Hashable, layout: Hashable, is_padded: bool, watch: Watch) -> _Step:
    watch.require_known_code()
    if any(attention.is_foreign(module) for module in model.modules()):
        raise NotReplayable("its attention is not wootz's")
    if any(value is True and name.startswith("output_") for name, value in vars(model.config).items()):
        raise NotReplayable("its config asks for more outputs than the logits")
    undo = watch.undoing()
    try:
        step = _Step(model, call, signature, layout, is_padded)
    except NotReplayable:
        raise
    except Exception as error:  # from a stand-in, or a fault of the call's, which the eager run then raises
        raise NotReplayable(f"recording it raised {type(error).__name__}: {error}") from error
    finally:
        has_assigned = undo()
    if has_assigned:
        raise NotReplayable("it keeps state in its modules")
    return step

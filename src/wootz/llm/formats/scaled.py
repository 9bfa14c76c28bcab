"""FP8 and compressed-tensors checkpoints, in which a matrix of 4 or 8 bits has a grid of scales."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.errors import prefixed
from wootz.core.quantized import Quantized
from wootz.core.sizes import ceil_div
from wootz.llm.errors import naming
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor
from wootz.ops.formats import checkpoints

# These say how their makers' kernels round activations and the KV cache. Ours keep more bits, and need none of them.
_OF_ACTIVATIONS = {"activation_scale", "input_scale", "input_scale_ub", "input_zero_point", "output_scale"}
_OF_ACTIVATIONS |= {"q_scale", "k_scale", "v_scale", "kv_scale", "q_zero_point", "k_zero_point", "v_zero_point"}
_SCALES = ("weight_scale_inv", "weight_scale")  # either is what the codes are multiplied by
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_KINDS = ("int4", "int8", "float8")
_STRATEGIES = ("tensor", "channel", "group", "block")


class Scaled(NamedTuple):
    types: tuple[str, ...]
    blocks: frozenset[tuple[int, int]]  # the rows and columns that the config says share a scale
    packed_bits: frozenset[int] = frozenset()
    needs_zeros: bool = False

    def join(self, stored: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
        joined = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _OF_ACTIVATIONS}

        def take(stem: str, *names: str) -> Tensor:
            if found := next((stem + name for name in names if stem + name in joined), None):
                return joined.pop(found)
            raise ValueError(f"has no tensor {' or '.join(stem + name for name in names)}")

        for name, codes in stored.items():
            is_packed = name.endswith(".weight_packed")
            if not is_packed and not (name.endswith(".weight") and codes.type in ("F8_E4M3", "I8")):
                continue
            stem = name.removesuffix("_packed").removesuffix("weight")
            del joined[name]
            if len(codes.shape) != 2 or 0 in codes.shape:
                raise ValueError(f"tensor {name} needs two axes that are not empty, got shape {codes.shape}")
            bits, shape = self._packing(codes, take(stem, "weight_shape")) if is_packed else (8, codes.shape)
            zeros = (
                take(stem, "weight_zero_point") if self.needs_zeros else joined.pop(stem + "weight_zero_point", None)
            )
            parts = codes, take(stem, *_SCALES), zeros, joined.pop(stem + "weight_g_idx", None)
            kind = "FP8" if codes.type == "F8_E4M3" else f"COMPRESSED-INT{bits}"
            read = functools.partial(self._read, file, bits, shape[1], *parts)
            joined[stem + "weight"] = Tensor(stem + "weight", kind, shape, read)
        return joined

    def _packing(self, words: Tensor, stated: Tensor) -> tuple[int, tuple[int, ...]]:
        """Give the bits of a packed matrix's codes, and its shape."""
        if stated.shape != (2,) or stated.type not in ("I32", "I64"):
            raise ValueError(f"tensor {stated.name} needs two integers, got {stated.type} of shape {stated.shape}")
        rows, columns = stated.read().tolist()
        for bits in sorted(self.packed_bits):
            if (words.type, words.shape) == ("I32", (rows, ceil_div(columns * bits, 32))):
                return bits, (rows, columns)
        needs = f"int32 words that hold {(rows, columns)} codes of the config's bits"
        raise ValueError(f"tensor {words.name} needs {needs}, got {words.type} of shape {words.shape}")

    def _read(
        self, file: Path, bits: int, columns: int, codes: Tensor, scales: Tensor, *others: Tensor | None
    ) -> Quantized:
        values, grid = codes.read(), scales.read()
        zeros, g_idx = (tensor.read() if tensor else None for tensor in others)
        with naming(file), prefixed(codes.name):
            grid = grid.astype(np.float32) if scales.type == "F8_E8M0" else grid
            grid = grid.reshape(-1, 1) if grid.ndim < 2 else grid
            block = self._block((len(values), columns), grid)
            if codes.type == "F8_E4M3":
                if g_idx is not None or (zeros is not None and zeros.astype(np.float32).any()):
                    raise ValueError("FP8 with zero points or a g_idx is not supported")
                return checkpoints.read_fp8(values, grid, block)
            is_unset = g_idx is None or (g_idx == -1).all()
            return checkpoints.read_compressed(values, bits, columns, grid, block, zeros, None if is_unset else g_idx)

    def _block(self, shape: tuple[int, int], grid: HostArray) -> tuple[int, int]:
        """Give the rows and columns that share a scale: a stated block, a row, or the whole matrix."""
        for rows, columns in (*sorted(self.blocks), (1, shape[1]), shape):
            if grid.shape == (ceil_div(shape[0], rows), ceil_div(shape[1], columns)):
                return rows, columns
        stated = "".join(f"{rows}×{columns} block, " for rows, columns in sorted(self.blocks))
        raise ValueError(f"needs a scale for each {stated}row or matrix of {shape}, got shape {grid.shape}")


def fp8(own: Settings) -> Scaled:
    own.allow("fmt", "e4m3")
    block = _block_of(own, "weight_block_size") if "weight_block_size" in own else (128, 128)
    return Scaled(("F8_E4M3", "F8_E8M0"), frozenset([block]))


def compressed_tensors(own: Settings) -> Scaled:
    own.allow("transform_config", {})  # it rotates the activations
    Settings(own.get("sparsity_config", dict, {}), "sparsity_config.").allow("format", "dense")
    groups = Settings(own.get("config_groups", dict), "config_groups.")
    blocks, bits, symmetric, lacked = set(), set(), set(), set()
    for name in groups.values:
        group = Settings(groups.get(name, dict), f"config_groups.{name}.")
        if "weights" not in group:
            continue
        weights = Settings(group.get("weights", dict), f"{group.prefix}weights.")
        layout, strategy = group.get("format", str, own.get("format", str)), weights.get("strategy", str, "tensor")
        kind = f"{weights.get('type', str, 'int')}{weights.size('num_bits', 8)}"
        choices = {layout: _LAYOUTS, kind: _KINDS, strategy: _STRATEGIES}
        lacked |= {chosen for chosen, known in choices.items() if chosen not in known}
        if weights.any("group_size", -1) != -1:
            blocks.add((1, weights.size("group_size")))
        if "block_structure" in weights:
            blocks.add(_block_of(weights, "block_structure"))
        bits.add(weights.size("num_bits", 8))
        symmetric.add(weights.get("symmetric", bool, True))
    if lacked:
        only = "weights in int4, int8 or float8, with scales by tensor, channel, group or block"
        raise ValueError(f"compressed-tensors with {', '.join(sorted(lacked))} is not supported (only {only})")
    return Scaled(("F8_E4M3", "I8", "I32", "I64"), frozenset(blocks), frozenset(bits), symmetric == {False})


def _block_of(settings: Settings, key: str) -> tuple[int, int]:
    sizes: list[Any] = settings.get(key, list)
    if len(sizes) != 2 or any(type(size) is not int or not 0 < size < 2**31 for size in sizes):
        settings.needs(key, "two sizes", sizes)
    return sizes[0], sizes[1]

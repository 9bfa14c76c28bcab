"""This module optimizes, caches and loads machine code. With a warm cache, Numba is never imported."""

import ctypes
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from wootz.backends import shelter
from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit.tile import I64, Tile
from wootz.backends.cpu.jit.tracing import emitting
from wootz.core import cache, philox

_addresses: dict[str, int] = {}


def address_of(name: str, variant: str, body: Callable[..., Any], arity: int, is_kept: bool = True) -> int:
    """Returns the address of a C function of `arity` 64-bit words, whose code `body` emits. It may return a word.

    `name` and `variant` must tell apart all bodies that these sources can make. Unless the code `is_kept` on disk,
    they have to do so only within this process.
    """
    return shelter.run(lambda: _load(name, f"{name} {variant}", body, arity, is_kept))


def _load(name: str, key: str, body: Callable[..., Any], arity: int, is_kept: bool) -> int:
    if key not in _addresses:
        symbol = f"wootz_{name}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        build = functools.partial(_assemble, symbol, body, arity)
        code = cache.fetch(name, f"{key} {_fingerprint()}", build) if is_kept else build()
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _addresses[key] = engine.get_function_address(symbol)
    return _addresses[key]


def _assemble(symbol: str, body: Callable[..., Any], arity: int) -> bytes:
    """Compiles the function to an object file."""
    machine = _machine()
    module = _link(_entry(symbol, body, arity))
    module.triple, module.data_layout = TARGET.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    # The kernels are vectorized and unrolled as they are written.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    _require_self_contained(module)
    if folder := os.environ.get("WOOTZ_ASSEMBLY_DIR"):
        Path(folder, f"{symbol}.s").write_text(machine.emit_assembly(module.clone()))
    return machine.emit_object(module)


def _require_self_contained(module: Any) -> None:
    """Refuses code that calls into Python or Numba: it runs without the GIL, and a missing symbol ends the process."""
    for value in (*module.functions, *module.global_variables):
        name, is_outside = value.name, value.is_declaration and not value.name.startswith("llvm.")
        if is_outside and (name.startswith(("Py", "_Py")) or not hasattr(ctypes.CDLL(None), name)):
            raise TypeError(f"the kernel uses something that needs Python or Numba at run time ({name})")


def _entry(symbol: str, body: Callable[..., Any], arity: int) -> str:
    """Returns the IR of the C function alone, in which routines are only declared."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    with emitting(builder):
        result = body(*map(Tile, function.args))
    builder.ret(I64(0) if result is None else result.value)
    return str(module)


def _link(entry: str) -> Any:
    """Links the entry's module with every routine that it reaches."""
    from wootz.backends.cpu.jit.bridge import SOURCES

    module, linked = llvm.parse_assembly(entry), set()
    while missing := [f.name for f in module.functions if f.is_declaration and f.name in SOURCES]:
        for source in (source for name in missing for source in SOURCES[name]):
            if source not in linked:
                linked.add(source)
                module.link_in(llvm.parse_assembly(source))
    module.verify()
    return module


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(TARGET.triple).create_target_machine(
        TARGET.cpu, TARGET.features, opt=3, reloc="static" if TARGET.is_x86 else "default", jit=True
    )


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine._dispose = lambda: None  # the pool's threads run its code until the process ends
    return engine


@functools.cache
def _fingerprint() -> str:
    """Names all that machine code depends on, besides its variant."""
    core = Path(philox.__file__).parent
    sources = [*sorted(Path(__file__).parents[1].rglob("*.py")), *sorted(core.glob("*.py"))]
    sources += sorted(core.parent.glob("ops/formats/*.py"))  # kernels trace the block types' functions
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest} {TARGET} {llvm.llvm_version_info} {importlib.metadata.version('numba')}"

"""What NVRTC makes of the kernels for real GPUs. Nothing here runs them."""

import functools
import inspect
import pickle
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="needs NVIDIA's bindings, which wootz[test-slow] installs on Linux")

import sharing
from gpu.catalogue import catalogue, launches_of
from gpu.emulator import TOOLKIT

import wootz as wz
from wootz.backends.cuda import arguments, compiler
from wootz.backends.cuda.kernels import elementwise
from wootz.backends.cuda.program import Kernel
from wootz.core import cache
from wootz.core.spec import Spec

# The sources tell only those before 8.0 from the later ones.
ARCHITECTURES = [75, 90, *(pytest.param(number, marks=pytest.mark.soak) for number in (80, 120))]
ON_TENSOR_CORES = {"tensor_gemm", "flash", "tensor_decode"}


def compilation(kernel, architecture):
    """wootz caches only the machine code, and these tests read the log and the PTX too."""
    key = f"{compiler._fingerprint()} {inspect.getsource(compiler)} {kernel} {architecture}"
    return pickle.loads(sharing.fetch("nvrtc", key, lambda: pickle.dumps(compiler.Compilation(kernel, architecture))))


@functools.cache
def compiled(architecture):
    """A launch of each kernel, whether it is hot, and its compilation."""
    entries = catalogue(architecture).values()
    return [(launch, is_hot, compilation(launch.kernel, architecture)) for launch, is_hot in entries]


@functools.cache
def disassembled(result):
    """Of that kernel alone: a file's plain kernels are compiled along with any variant."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(result.cubin), file.flush()
        code = subprocess.check_output([TOOLKIT / "bin/nvdisasm", "-c", "-ndf", file.name], text=True)
    return code.partition(f"\n.text.{result.symbol.decode()}:")[2].partition("\t.section")[0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_template_compiles_without_a_warning(architecture):
    sources = "".join(path.read_text() for path in compiler.SOURCES.glob("*.cu"))
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(", sources)
    assert len(names) == sources.count("__global__")
    expected = set(names) - ({"add_splits", "tensor_gemv", *ON_TENSOR_CORES} if architecture < 80 else set())
    expected -= set() if architecture == 90 else {"hopper_flash"}
    assert {launch.kernel.name for launch, *_ in compiled(architecture)} == expected
    for launch, _, result in compiled(architecture):
        assert (result.cubin[:4], result.log) == (b"\x7fELF", ""), launch.kernel


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hot_variants_have_wide_loads_and_no_spills(architecture):
    faults = {}
    for launch, is_hot, result in compiled(architecture):
        code = disassembled(result) if is_hot else ""
        # Spills, and arrays that did not fit registers, go through local memory.
        if local := re.findall(r"\b(?:STL|LDL)\b", code):
            faults[str(launch.kernel)] = f"{len(local)} local accesses"
        if (
            is_hot
            and launch.kernel.name not in ("add_splits", "list_jobs")
            and not re.search(r"\bLDG\S*\.(128|256)", code)
        ):
            faults[str(launch.kernel)] = "no wide load"
    assert not faults


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.soak), 90])
def test_tensor_core_kernels_hold_their_instructions_and_fit_the_smallest_gpu(architecture):
    chosen = [(launch, result) for launch, _, result in compiled(architecture) if launch.kernel.name in ON_TENSOR_CORES]
    assert {launch.kernel.variant[1] for launch, _ in chosen if launch.kernel.name == "flash"} == {64, 128, 256}
    for launch, result in chosen:
        words = set(re.findall(r"\b[A-Z][A-Z0-9_.]+", disassembled(result)))
        product = "HMMA.16816.F32" + ".BF16" * (launch.kernel.variant[0] == "bf16")
        assert {product, "LDSM.16.M88.4"} <= words, launch.kernel
        assert any(word.startswith("LDGSTS") for word in words), launch.kernel
        assert not any(word.startswith(("STL", "LDL")) for word in words), launch.kernel
        # With compute capability 8.6 a block may have 99 KiB. All of it is asked for at the launch.
        assert not re.search(rb"\.shared \.align \d+ \.b8 \w+\[\d", result.ptx), launch.kernel
        assert 0 < launch.shared <= 99 * 1024, launch.kernel


@pytest.mark.parametrize(("format", "rows"), [("q4_0", 1), ("q4_0", 16), ("int4", 8)])
def test_the_4_bit_gemv_has_at_most_219_instructions_for_16_products(format, rows):
    x, weight = np.empty((rows, 4096), np.float16), wz.quantize(np.zeros((32, 4096), np.float32), format)
    [launch] = launches_of(lambda: wz.linear(x, weight))
    code = disassembled(compilation(launch.kernel, 90))
    # Its loop runs from the last label before the first product to the branch back there.
    label = re.findall(r"^(\.L_x_\d+):", code.partition("HMMA")[0], re.MULTILINE)[-1]
    loop, branch, _ = code.partition(f"{label}:")[2].partition(f"BRA `({label})")
    assert branch
    assert loop.count("HMMA") == (32 if rows == 16 else 16)
    assert loop.count(";") + 1 <= 219 * loop.count("HMMA") // 16


def _code_of(name):
    """The machine code for compute capability 9.0 of each variant of a kernel."""
    return {launch.kernel: disassembled(result) for launch, _, result in compiled(90) if launch.kernel.name == name}


def test_decode_attention_has_at_most_128_registers():
    variants = _code_of("tensor_decode")
    assert {kernel.variant[1:4] for kernel in variants} >= {(64, 64, 0), (128, 128, 0), (128, 128, 128), (576, 512, 0)}
    for kernel, code in variants.items():
        assert 64 < max(map(int, re.findall(r"\bR(\d+)\b", code))) < 128, kernel


def test_flash_attention_copies_the_next_tiles_before_it_multiplies():
    for kernel, code in _code_of("flash").items():
        # From a step's wait for copies on: one barrier, the copies of the next step, and then products alone.
        step = " ".join(re.findall(r"\b(DEPBAR|BAR|LDGSTS|HMMA)\b", code))
        assert re.search(r"DEPBAR BAR( LDGSTS)+( HMMA)+( LDGSTS)*$", step), kernel


def test_flash_attention_on_hopper_weighs_while_it_multiplies():
    variants = _code_of("hopper_flash")
    assert {kernel.variant[1] for kernel in variants} == {64, 128, 256}
    for kernel, code in variants.items():
        # From the wait for a step's scores to the wait for the values' product, which is running meanwhile.
        meanwhile = re.search(r"(?s)WARPGROUP.DEPBAR.LE gsb0, 0x1(.*?)WARPGROUP.DEPBAR.LE gsb0, 0x0", code)[1]
        assert meanwhile.count("MUFU.EX2") >= kernel.variant[3] // 2, kernel
        assert all(word in code for word in ("HGMMA", "LDGSTS")), kernel


def _type_of(argument):
    if isinstance(argument, tuple):
        return type(argument).__name__
    return (
        "*"
        if argument is None or isinstance(argument, Spec)
        else "float"
        if isinstance(argument, float)
        else "long long"
    )


def test_arguments_match_the_compiled_parameters():
    for launch, _, result in compiled(90):
        signature = subprocess.run(["c++filt", result.symbol], capture_output=True, text=True, check=True).stdout
        listed = re.sub(r"<[^<>]*>", "", re.sub(r"<[^<>]*>", "", signature)).partition("(")[2].rstrip(")\n")
        types = ["*" if name.endswith("*") else name for name in listed.split(", ")]
        assert types == [_type_of(argument) for argument in launch.arguments], launch.kernel

        entry = result.ptx.decode().partition(f".entry {result.symbol.decode()}(")[2].partition(")")[0]
        parameters = re.findall(r"\.param .*?\.[bsuf](\d+) [^\[\n]*(?:\[(\d+)\])?", entry)
        sizes = [4 if isinstance(a, float) else 8 * len(list(arguments.encode(a))) for a in launch.arguments]
        assert [int(bits) // 8 * int(count or 1) for bits, count in parameters] == sizes, launch.kernel


def _field_checks(struct, name):
    offset = 0
    for field, value in struct._asdict().items():
        size = 8 * len(list(arguments.encode(value)))
        yield f"static_assert(sizeof({name}::{field}) == {size} && __INTADDR__(&(({name}*)0)->{field}) == {offset});"
        if hasattr(value, "_fields"):
            yield from _field_checks(value, type(value).__name__)
        offset += size


def compile_with(monkeypatch, kernel, addition):
    file = f"{kernel.file}.cu".encode()
    with monkeypatch.context() as patch:
        patch.setitem(compiler._sources(), file, compiler._sources()[file] + addition.encode())
        return compiler.binary(kernel, 90)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WOOTZ_CACHE_DIR", str(tmp_path))


def test_structs_and_enums_match_their_twins(monkeypatch, empty_cache):
    instances = {
        "Dense": "Dense<f16>",
        "Coded": "Coded<4, CODES, f16, 4, 1, ABSENT, ABSENT, false, false>",
        "Payload": None,
    }
    enums = {"transfer": arguments.TYPES, "elementwise": elementwise._FUNCTIONS}
    checks = {}
    for kernel, (launch, _) in catalogue(90).items():
        _, lines = checks.setdefault(kernel.file, (kernel, set()))
        lines.update(f"static_assert({name} == {number});" for number, name in enumerate(enums.get(kernel.file, ())))
        for struct in (argument for argument in launch.arguments if hasattr(argument, "_fields")):
            if name := instances.get(type(struct).__name__, type(struct).__name__):
                lines.update(_field_checks(struct, name))
    for kernel, lines in checks.values():
        assert lines
        assert compile_with(monkeypatch, kernel, "\n".join(lines)).code


def test_a_compile_error_shows_its_log(monkeypatch, empty_cache):
    with pytest.raises(
        wz.BackendError, match=r'(?s)compile move for sm_90.*transfer.cu\(\d+\).*"nonsense" is undefined'
    ):
        compile_with(monkeypatch, Kernel("transfer", "move"), "int f() { return nonsense; }")


def test_kernels_are_cached_by_architecture(empty_cache):
    compiles, kernel = [], Kernel("transfer", "fill", (32,))
    with cache.on_compile(compiles.append):
        first, again, other = (compiler.binary(kernel, architecture) for architecture in (80, 80, 90))
    assert (len(compiles), first == again, first == other) == (2, True, False)


def test_compiling_leaves_the_driver_alone(run_python):
    # The emulator lacks the driver's private tables, so NVRTC would crash if it looked for them.
    script = """
from gpu import catalogue, emulator
emulator.library()
launch, _ = next(iter(catalogue.catalogue(75).values()))
print(emulator.compiler.Compilation(launch.kernel, 75).cubin[1:4].decode())
"""
    assert run_python(script, PYTHONPATH=Path(__file__).parents[1]) == "ELF"


def test_threads_may_make_the_first_compiles_at_once(run_python, tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
from wootz.backends.cuda.compiler import Kernel, binary
with ThreadPoolExecutor(4) as pool:
    print(len(set(pool.map(lambda size: binary(Kernel("transfer", "fill", (size,)), 80), range(1, 5)))))
"""
    assert run_python(script, WOOTZ_CACHE_DIR=tmp_path) == "4"


def test_a_gpu_newer_than_the_compiler_gets_ptx(empty_cache):
    code = compiler.binary(Kernel("transfer", "move"), 990).code
    assert b".target sm_" in code
    assert code.endswith(b"\0")

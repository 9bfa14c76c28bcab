"""Whatever state the kernel cache is in, every call works."""

from concurrent.futures import ThreadPoolExecutor

import pytest

SCRIPT = """
import sys, numpy as np, wootz as wz
assert wz.add(np.array([1, 5], np.float16), 2.0, backend="cpu").tolist() == [3, 7]
print("compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def run(run_python):
    return lambda folder, **variables: run_python(SCRIPT, WOOTZ_CACHE_DIR=folder, WOOTZ_NUM_THREADS=1, **variables)


@pytest.mark.slow
def test_eight_processes_fill_one_empty_cache(run, tmp_path):
    with ThreadPoolExecutor(8) as starters:
        assert "compiled" in set(starters.map(run, [tmp_path] * 8))
    assert sorted(path.name.split("-")[0] for path in tmp_path.iterdir()) == ["map", "pool"]
    assert run(tmp_path) == "loaded"


def test_damaged_entries_are_compiled_again(run, tmp_path):
    run(tmp_path)
    truncated, changed = tmp_path.iterdir()
    truncated.write_bytes(truncated.read_bytes()[:100])
    changed.write_bytes(changed.read_bytes()[:-200] + bytes(200))
    assert [run(tmp_path), run(tmp_path)] == ["compiled", "loaded"]


def test_a_folder_that_cannot_be_written(run, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert run(tmp_path / "file" / "cache") == "compiled"


def test_another_processors_code_is_never_loaded(run, tmp_path):
    assert [run(tmp_path), run(tmp_path, NUMBA_CPU_NAME="generic")] == ["compiled", "compiled"]

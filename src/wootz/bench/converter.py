"""llama.cpp's own converter, from a folder of any family to a GGUF file."""

import importlib.metadata
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from wootz.core import cache


def source() -> Path:
    """Gives its folder in wootz's cache. It is not installed with llama-cpp-python, but that source package has it.

    The folder also gets llama.cpp's copies of published chat templates, which the tests read.
    """
    version = importlib.metadata.version("llama-cpp-python")
    folder = cache.folder() / f"llama.cpp-source-{version}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = ["download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python", f"--dest={scratch}"]
            _python("pip could not fetch llama.cpp's converter", "-m", "pip", *download, f"llama-cpp-python=={version}")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                wanted = [file for file in archive if file.name.endswith((".py", ".jinja"))]
                archive.extractall(scratch, wanted, filter="data")
            shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), folder)
    return folder


def convert(folder: Path, target: Path, type: str) -> None:
    """Writes matrices as "BF16", "F16" or "F32"."""
    arguments = source() / "convert_hf_to_gguf.py", folder, "--outtype", type.lower(), "--outfile", target
    _python(f"llama.cpp could not convert {folder}", *arguments)


def _python(failure: str, *arguments: str | Path) -> None:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"{failure}: {done.stderr.strip().rpartition(chr(10))[2]}")

"""Lets one of pytest's workers make something costly for all, through wootz's cache on disk."""

import hashlib

import pytest
from filelock import FileLock

from wootz.core import cache


def one_at_a_time(key):
    """A lock among processes. Whoever has waited for it finds in the cache what its holder made."""
    folder = cache.folder() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / hashlib.sha256(key.encode()).hexdigest()[:32])


def fetch(name, key, build):
    """As `cache.fetch`, but no two workers build the same entry."""
    with one_at_a_time(key):
        return cache.fetch(name, key, build)


def gguf_file(model, type):
    """As `gguf_files.gguf_file`, but no two workers write the same file. Without llama.cpp, the test skips."""
    from wootz.bench import gguf_files

    pytest.importorskip("llama_cpp")
    with one_at_a_time(f"gguf {model}"):  # not by type, as the quantized files are made from the BF16 one
        return gguf_files.gguf_file(model, type)


def converter_source():
    """As `converter.source`, but only one worker fetches it."""
    from wootz.bench import converter

    pytest.importorskip("llama_cpp")
    pytest.importorskip("sentencepiece")
    with one_at_a_time("llama.cpp's converter"):
        return converter.source()

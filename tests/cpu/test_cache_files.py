"""A kernel cache that one user fills, as an image's build does, can be read by another."""

import os
import stat

import pytest

from wootz.core import cache


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_the_umask_decides_who_may_read(tmp_path, monkeypatch, umask):
    monkeypatch.setenv("WOOTZ_CACHE_DIR", str(folder := tmp_path / "cache"))
    before = os.umask(umask)
    try:
        assert cache.fetch("kernel", "key", lambda: b"code") == b"code"
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) & 0o777 for path in (folder, *folder.iterdir())]
    assert modes == [0o777 & ~umask, 0o666 & ~umask]

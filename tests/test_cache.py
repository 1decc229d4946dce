import os

import pytest

from fa_kernels import cache


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_KERNELS_CACHE", str(tmp_path / "cache"))


def store(key, size=1):
    return cache.entry(key, lambda folder: (folder / "data").write_bytes(bytes(size)))


def test_an_entry_is_built_once():
    store("a", 3)
    assert (store("a", 5) / "data").stat().st_size == 3


def test_an_interrupted_build_leaves_nothing():
    def interrupted(folder):
        (folder / "data").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.entry("a", interrupted)
    assert not list(cache.root().glob("*/*/data"))


def test_the_entry_unused_for_longest_is_evicted(monkeypatch):
    monkeypatch.setenv("FA_KERNELS_CACHE_MB", "1")
    old, used = store("old", 400_000), store("used", 400_000)
    os.utime(old, (2, 2))
    os.utime(used, (1, 1))
    store("used")
    new = store("new", 400_000)
    assert [folder.exists() for folder in (old, used, new)] == [False, True, True]


def test_clear_removes_only_entries():
    store("a")
    (cache.root() / "notes.txt").write_text("mine")
    cache.clear()
    assert cache.size() == 0 and (cache.root() / "notes.txt").exists()


def test_a_folder_that_cannot_be_written_names_the_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FA_KERNELS_CACHE", str(tmp_path / "file"))
    with pytest.raises(OSError, match="set FA_KERNELS_CACHE"):
        store("a")

"""A folder of build results, addressed by content and safe to share between processes.

An entry is built in a scratch folder under a file lock and appears by one rename, so a reader
sees all of it or none. The lock dies with its process: a killed builder blocks nobody.
"""

import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

_CHECKSUMS = "checksums.json"
_DEFAULT_LIMIT_MB = 2048


def root() -> Path:
    """The cache folder: $FA_KERNELS_CACHE, else the user's cache folder."""
    chosen = os.environ.get("FA_KERNELS_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("fa_kernels")


def digest(*parts: str | bytes) -> str:
    """A key for the given contents."""
    sha = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        sha.update(len(data).to_bytes(8, "little") + data)
    return sha.hexdigest()[:32]


def entry(
    key: str, build: Callable[[Path], None], fresh: Callable[[Path], bool] = lambda folder: True
) -> Path:
    """The folder stored under `key`, made by `build(folder)` if it is missing or damaged.

    `fresh(folder)` may reject an intact entry, for inputs that only the build discovers.
    """
    folder = root() / "entries" / key
    if not (_intact(folder) and fresh(folder)):
        try:
            for part in ("entries", "locks", "scratch"):
                (root() / part).mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(root() / "locks" / key):
                if not (_intact(folder) and fresh(folder)):
                    _publish(folder, build)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot build in the cache folder {root()}: {error.strerror or error}. Free "
                "some space there, or set FA_KERNELS_CACHE to a folder that you can write to",
            ) from error
        _trim(keep=folder)
    elif os.access(folder, os.W_OK):
        folder.touch()  # Entries are evicted by last use.
    return folder


def size() -> int:
    """The bytes that the entries take."""
    return sum(nbytes for _, nbytes, _ in _entries())


def clear() -> None:
    """Delete every entry. Files that the cache did not make are left alone."""
    for _, _, folder in _entries():
        shutil.rmtree(folder, ignore_errors=True)


def _checksums(folder: Path) -> dict[str, int]:
    files = (path for path in folder.iterdir() if path.is_file() and path.name != _CHECKSUMS)
    return {path.name: zlib.crc32(path.read_bytes()) for path in files}


def _intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _publish(folder: Path, build: Callable[[Path], None]) -> None:
    scratch_root = root() / "scratch"
    for abandoned in scratch_root.glob(f"{folder.name}.*"):  # We hold this key's lock.
        shutil.rmtree(abandoned, ignore_errors=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=scratch_root))
    try:
        build(scratch)
        (scratch / _CHECKSUMS).write_text(json.dumps(_checksums(scratch)))
        scratch.chmod(0o755)
        shutil.rmtree(folder, ignore_errors=True)
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _entries() -> list[tuple[float, int, Path]]:
    """(last use, bytes, folder) of each entry."""
    found = []
    for folder in (root() / "entries").glob("*"):
        try:
            nbytes = sum(path.stat().st_size for path in folder.iterdir())
            found.append((folder.stat().st_mtime, nbytes, folder))
        except OSError:  # Another process has just evicted it.
            continue
    return found


def _trim(keep: Path) -> None:
    """Evict the entries unused for longest until the rest fit $FA_KERNELS_CACHE_MB."""
    setting = os.environ.get("FA_KERNELS_CACHE_MB", str(_DEFAULT_LIMIT_MB))
    if not setting.isdecimal():
        raise ValueError(f"FA_KERNELS_CACHE_MB must be a whole number of MiB, not {setting!r}")
    entries = sorted(_entries())
    excess = sum(nbytes for _, nbytes, _ in entries) - (int(setting) << 20)
    for _, nbytes, folder in entries:
        if excess > 0 and folder != keep:
            shutil.rmtree(folder, ignore_errors=True)
            excess -= nbytes

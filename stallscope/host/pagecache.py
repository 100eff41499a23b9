"""Puts a data set's files into the page cache or out of it, without root and without touching other files."""

import ctypes
import mmap
import os
import random
import resource
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from stallscope.schema.records import Effect
from stallscope.settings.kinds import cache_fraction

_BLOCK = 4 * 2**20  # a partial state takes or leaves whole blocks, each of them larger than the kernel's folios
_WINDOW = 2**30
_MEASURED_FILES = 5000
_PROBED_PAGES = 1000
_TOLERANCE = 0.1

_large: dict[tuple[str, ...], list[str]] = {}  # the data sets that are listed at most once, with their files

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))


def prepare(paths: Iterable[str | Path], state: str | None) -> float | None:
    """Brings the files under `paths` to a state (cold, warm, N%; None leaves them), and measures the cached share.

    The share is None where there is no data. With no state it is also None for a large data set, which is not listed.
    """
    roots = tuple(map(str, paths))
    if roots not in _large and len(files := _listed(roots, _MEASURED_FILES + 1)) > _MEASURED_FILES:
        _large[roots] = []
    if roots in _large:
        if state is None:
            return None
        files = _large[roots] = _large[roots] or _listed(roots)
    if state is not None:
        _arrange(files, cache_fraction(state))
    return _cached_share(random.Random(0).sample(files, min(len(files), _MEASURED_FILES)))


def effect(state: str, shares: Iterable[float | None]) -> Effect:
    """What became of `storage.cache`, given what `prepare` returned on each node."""
    wanted = cache_fraction(state)
    known = [share for share in shares if share is not None]
    if not known:
        note = "the cache could not be measured: `data` holds no file that this user may read"
        return Effect(value=state, applied=False, note=note)
    worst = max(known, key=lambda share: abs(share - wanted))
    if abs(worst - wanted) <= _TOLERANCE:
        return Effect(value=state, applied=True, note=None)
    why = (
        "it is on a file system that lives in memory, such as tmpfs, or another process has it mapped"
        if worst > wanted
        else "it does not fit in memory, or its file system bypasses the page cache"
    )
    return Effect(value=state, applied=False, note=f"{worst:.0%} of the data was cached, not {wanted:.0%}: {why}")


def _listed(roots: tuple[str, ...], most: int | None = None) -> list[str]:
    return sorted(set(islice((file for root in roots for file in _files_under(root)), most)))


def _files_under(path: str) -> Iterator[str]:
    """Follows links, because data sets are often made of them."""
    if os.path.isfile(path):
        yield path
    seen = set()
    for folder, inside, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inside.clear()
            continue
        seen.add(real)
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in names))


def _opened(files: list[str]) -> Iterator[tuple[str, int, os.stat_result]]:
    for file in files:
        try:
            descriptor = os.open(file, os.O_RDONLY)
        except OSError:  # the script cannot read it either
            continue
        try:
            yield file, descriptor, os.fstat(descriptor)
        finally:
            os.close(descriptor)


def _arrange(files: list[str], share: float) -> None:
    """Caches `share` of the bytes, spread evenly, so that any stretch of an epoch meets the same mix."""
    owed = 0.0
    buffer = memoryview(bytearray(_BLOCK))
    for _, descriptor, status in _opened(files):
        if share < 1:
            _evict(descriptor, status.st_size)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would fill the gaps
        for start in range(0, status.st_size if share else 0, _BLOCK):
            length = min(_BLOCK, status.st_size - start)
            owed += share * length
            if owed >= length / 2:
                os.preadv(descriptor, [buffer[:length]], start)
                owed -= length


def _evict(descriptor: int, size: int) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if _cached_pages(descriptor, size):  # dirty pages stay until they are written
        try:
            os.fdatasync(descriptor)
        except OSError:  # a read-only file system has none
            return
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _cached_share(files: list[str]) -> float | None:
    cached, total = 0.0, 0
    hidden: dict[str, int] = {}
    for file, descriptor, status in _opened(files):
        total += (size := -(-status.st_size // mmap.PAGESIZE))
        visible = os.geteuid() == status.st_uid or os.access(file, os.W_OK, effective_ids=True)  # else "all cached"
        if visible and (pages := _cached_pages(descriptor, status.st_size)) is not None:
            cached += pages
        elif size:
            hidden[file] = size
    if hidden:
        cached += _probed_share(hidden) * sum(hidden.values())
    return cached / total if total else None


def _probed_share(pages: dict[str, int]) -> float:
    """Reads some pages of files whose state `mincore` hides. One that had to come from storage is evicted again."""
    generator, cached = random.Random(0), []
    drawn = Counter(generator.choices(list(pages), list(pages.values()), k=_PROBED_PAGES))
    for file, descriptor, _ in _opened(list(drawn)):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead
        for page in generator.choices(range(pages[file]), k=drawn[file]):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
            os.pread(descriptor, 1, page * mmap.PAGESIZE)
            cached.append(resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == before)
            if not cached[-1]:
                os.posix_fadvise(descriptor, page * mmap.PAGESIZE, mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
    return sum(cached) / max(1, len(cached))


def _cached_pages(descriptor: int, size: int) -> int | None:
    pages = 0
    for start in range(0, size, _WINDOW):
        length = min(_WINDOW, size - start)
        address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
        if address == _MAP_FAILED:
            return None
        flags = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
        failed = _libc.mincore(address, length, flags)
        _libc.munmap(address, length)
        if failed:
            return None
        pages += flags.raw.translate(_LOWEST_BIT).count(1)
    return pages

"""Measure the storage under a path, past the page cache, and print the result as JSON.

It writes and reads back a nameless file of at most 256 MiB. Where it may not write, it reads the files that are there.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CHUNK = 1 << 20
MOST_BYTES = 256 << 20


def uncache(file: int) -> None:
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def rate(pieces: Iterator[int], seconds: float) -> float | None:
    """Bytes per second of work that yields the bytes of each piece."""
    start, total = time.perf_counter(), 0
    for size in pieces:
        total += size
        if time.perf_counter() - start > seconds:
            break
    return total / (time.perf_counter() - start) if total else None


def writes(file: int, most_bytes: int) -> Iterator[int]:
    noise = os.urandom(4 * CHUNK)  # zeros could be compressed away
    for _ in range(max(most_bytes // len(noise), 1)):
        written = os.write(file, noise)
        os.fdatasync(file)
        yield written


def reads(file: int) -> Iterator[int]:
    uncache(file)
    for offset in range(0, os.fstat(file).st_size, CHUNK):
        yield len(os.pread(file, CHUNK, offset))


def reads_under(path: Path) -> Iterator[int]:
    for name in itertools.chain([path], path.rglob("*")):
        if name.is_file() and os.access(name, os.R_OK):
            with name.open("rb") as file:
                yield from reads(file.fileno())


def random_read_ms(file: int, seconds: float) -> float:
    uncache(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
    times = []
    for page in random.Random(0).sample(range(os.fstat(file).st_size // 4096), 200):
        start = time.perf_counter()
        os.pread(file, 4096, page * 4096)
        times.append(time.perf_counter() - start)
        if sum(times) > seconds:
            break
    return 1000 * statistics.mean(times)


def measure(path: Path, seconds: float) -> dict[str, Any]:
    free_bytes = shutil.disk_usage(path).free
    result = {"path": str(path), "free_bytes": free_bytes, "write_bytes_per_s": None, "random_read_ms": None}
    try:
        with tempfile.TemporaryFile(dir=path if path.is_dir() else path.parent) as file:
            return result | {
                "write_bytes_per_s": rate(writes(file.fileno(), min(MOST_BYTES, free_bytes // 10)), seconds),
                "read_bytes_per_s": rate(reads(file.fileno()), seconds),
                "random_read_ms": random_read_ms(file.fileno(), seconds / 2),
            }
    except OSError:
        return result | {"read_bytes_per_s": rate(reads_under(path), 2 * seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", default=Path(tempfile.gettempdir()))
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each measurement")
    args = parser.parse_args()
    try:
        print(json.dumps(measure(args.path.expanduser(), args.seconds)))
    except OSError as error:
        raise SystemExit(f"{args.path}: {error.strerror}") from None


if __name__ == "__main__":
    main()

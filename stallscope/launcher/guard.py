"""Copy-on-write for the scratch view, inside a rank: a write through a link must not reach the user's file."""

import builtins
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stallscope.tracer.probes.imports import after_import

from .messages import View
from .view import CHECKPOINT_SUFFIXES, is_within, make_private

_READING = frozenset(("r", "rb", "rt"))


class _Wrapped:
    """Like a built-in function, and unlike a Python one, it does not become a method when a class holds it."""

    def __init__(self, original: Callable[..., Any], handler: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(handler, original)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)

    def __reduce__(self) -> str:
        return self.__name__  # type: ignore[attr-defined]


def _wrap(modules: list[ModuleType], name: str, handler: Callable[..., Any]) -> None:
    original = getattr(modules[0], name)
    wrapped = _Wrapped(original, handler)
    for module in modules:
        setattr(module, name, wrapped)
    if original in os.supports_dir_fd:
        os.supports_dir_fd.add(wrapped)


def protect_files(view: View) -> None:
    Guard(view).install()


class Guard:
    """Handlers take the original function, then its arguments under the names that it gives them."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._inside = threading.local()

    def install(self) -> None:
        _wrap([builtins, io], "open", self._open)
        _wrap([shutil], "rmtree", self._remove_folder)
        handlers: dict[str, Callable[..., Any]] = {
            "open": self._os_open,
            "mkdir": self._create,
            "symlink": self._link,
            "link": self._link,
            "rename": self._rename,
            "replace": self._rename,
            "remove": self._remove,
            "unlink": self._remove,
            "rmdir": self._remove_folder,
            "chdir": self._enter,
        }
        for name, handler in handlers.items():
            _wrap([os], name, handler)
        # These two write checkpoints from native code.
        after_import("torch.serialization", self._wrap_torch)
        after_import("safetensors", lambda: _wrap([sys.modules["safetensors"]], "serialize_file", self._serialize_file))

    def _wrap_torch(self) -> None:
        _wrap([sys.modules["torch.serialization"], sys.modules["torch"]], "save", self._torch_save)

    def _absolute(self, path: Any) -> str:
        """Empty for a descriptor, a buffer, or the guard's own work."""
        if getattr(self._inside, "busy", False) or not isinstance(path, str | bytes | os.PathLike):
            return ""
        return os.path.abspath(os.fsdecode(path))

    def _is_users_checkpoint(self, path: str) -> bool:
        """Scripts also reach the working folder by absolute paths, through `__file__` or `resolve()`."""
        view = self._view
        if not path.endswith(CHECKPOINT_SUFFIXES) or not is_within(path, [view.workdir]):
            return False
        if is_within(path, [view.root, *view.named, *view.data]):
            return False
        return os.path.isfile(path) and os.stat(path).st_mtime_ns < view.since_ns

    def _claim(self, path: Any, content: bool | None) -> Any:
        """Get a path ready to be changed, and return the path to use."""
        absolute = self._absolute(path)
        if self._is_users_checkpoint(absolute):
            path = absolute = self._view.root + absolute
        if is_within(absolute, [self._view.root]):
            self._inside.busy = True
            try:
                make_private(self._view, absolute, content=content)
            finally:
                self._inside.busy = False
        return path

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if mode not in _READING and not options.get("opener"):
            file = self._claim(file, None if "x" in mode else "w" not in mode)
        return original(file, mode, *args, **options)

    def _os_open(self, original: Any, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR) and options.get("dir_fd") is None:
            replaced = flags & os.O_TRUNC and flags & os.O_CREAT
            path = self._claim(path, None if flags & os.O_EXCL else not replaced)
        return original(path, flags, *args, **options)

    def _torch_save(self, original: Any, obj: Any, f: Any, *args: Any, **options: Any) -> Any:
        return original(obj, self._claim(f, False), *args, **options)

    def _serialize_file(self, original: Any, tensor_dict: Any, filename: Any, *args: Any, **options: Any) -> Any:
        return original(tensor_dict, self._claim(filename, False), *args, **options)

    def _create(self, original: Any, path: Any, *args: Any, **options: Any) -> Any:
        return original(path if options.get("dir_fd") else self._claim(path, None), *args, **options)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **options: Any) -> Any:
        return original(src, self._claim(dst, None), *args, **options)

    def _rename(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        if any(options.values()):
            original(src, dst, **options)
        elif self._is_users_checkpoint(self._absolute(src)):
            shutil.copyfile(src, dst)
        else:
            original(self._claim(src, None), self._claim(dst, None))

    def _remove(self, original: Any, path: Any, **options: Any) -> None:
        if options.get("dir_fd") or not self._is_users_checkpoint(self._absolute(path)):
            self._create(original, path, **options)

    def _remove_folder(self, original: Any, path: Any, *args: Any, **options: Any) -> None:
        if not options.get("dir_fd"):
            self._claim(path, None)
            if is_within(self._absolute(path), [self._view.root]) and os.path.islink(self._absolute(path)):
                return os.unlink(self._absolute(path))
        original(path, *args, **options)

    def _enter(self, original: Any, path: Any) -> None:
        if absolute := self._absolute(path):
            self._claim(os.path.join(absolute, "any"), None)
        original(path)

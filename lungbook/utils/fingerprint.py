"""Content hashes for cache keys.

Data is hashed by value. The code of lungbook and of `LIBRARIES` is hashed by name, and
`hash_environment` stands for its content. Any other code can read a file or keep state, so a value
that contains it has no fingerprint.

`joblib.hash` is not used: it ignores the order of a dict, and so of a network's named layers, and
it hashes a tensor by its address.
"""

import copyreg
import dataclasses
import functools
import hashlib
import sys
from collections.abc import Iterator
from importlib.metadata import version
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from lungbook.utils.files import PACKAGE

LIBRARIES = {
    **{name: name for name in ("torch", "monai", "numpy", "scipy", "pandas", "captum")},
    **{name: name for name in ("nibabel", "pydicom", "SimpleITK", "mlxtend")},
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
}
"""The distribution name of each import name."""
SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
SOURCE_FILES = sorted(
    path for path in PACKAGE.rglob("*.*") if path.suffix in (".py", ".html", ".safetensors")
)


class UnhashableError(Exception):
    """A value can affect a result in a way that no hash captures."""


def compute_fingerprint(*values: object) -> str:
    """Hash values so that equal content gives the same digest in every process.

    Args:
        *values: Arrays, tensors, networks, transforms, and containers of these.

    Returns:
        32 hexadecimal digits.

    Raises:
        UnhashableError: If a value contains a user's code, or cannot be pickled.
    """
    digest = hashlib.sha256()
    visited: dict[int, tuple[int, object]] = {}

    def update_digest(value: Any) -> None:
        if type(value) in SCALAR_TYPES:
            digest.update(repr(value).encode() + b"\0")
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif id(value) in visited:
            digest.update(b"@%d" % visited[id(value)][0])
        else:
            # Equal tuples must not differ by identity, and they cannot form a cycle alone.
            if not isinstance(value, tuple | frozenset):
                visited[id(value)] = (len(visited), value)
            digest.update(b"(")
            for part in _decompose(value):
                update_digest(part)
            digest.update(b")")

    try:
        update_digest(values)
    except UnhashableError:
        raise
    except Exception as error:  # Such as an open file or a lock, which pickle refuses too.
        raise UnhashableError(str(error)) from error
    return digest.hexdigest()[:32]


def hash_environment() -> str:
    """Hash the package's source and weights, and the versions of Python and `LIBRARIES`.

    Returns:
        32 hexadecimal digits.

    Raises:
        UnhashableError: If the source has changed since it was imported.
    """
    if _stat_source_files() != _STAMPS_AT_IMPORT:
        raise UnhashableError("lungbook's source has changed since it was imported")
    return _hash_installation()


@functools.cache
def _hash_installation() -> str:
    hashes = [hashlib.sha256(path.read_bytes()).digest() for path in SOURCE_FILES]
    return compute_fingerprint(hashes, sys.version, list(map(_get_version, LIBRARIES.values())))


def _get_version(distribution: str) -> str:
    try:
        return version(distribution)
    except ModuleNotFoundError:  # A worker needs only the libraries that its jobs import.
        return ""


def _stat_source_files() -> list[int]:
    return [path.stat().st_mtime_ns for path in SOURCE_FILES if path.exists()]


def _decompose(value: Any) -> Iterator[object]:
    """Yield the parts that determine a value."""
    if isinstance(value, ModuleType):
        _check_trusted(value.__name__, value.__name__)
        yield value.__name__
    elif isinstance(value, type):
        _check_trusted(value.__module__, value.__name__)
        for member in vars(value).values():  # A user may have replaced a method.
            if type(member) is FunctionType:
                _check_trusted(member.__globals__["__name__"], member.__name__)
        yield value.__module__, value.__qualname__, value.__bases__
    elif isinstance(value, FunctionType):
        _check_trusted(value.__globals__["__name__"], value.__name__)
        yield value.__module__, value.__qualname__, value.__code__.co_firstlineno
        if "<locals>" in value.__code__.co_qualname:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            yield value.__code__.co_code, value.__defaults__, value.__kwdefaults__, cells
    elif isinstance(value, MethodType):
        yield value.__func__, value.__self__
    else:
        yield type(value)
        yield from _decompose_instance(value)


def _decompose_instance(value: Any) -> Iterator[object]:
    torch = sys.modules.get("torch")
    is_lungbook = type(value).__module__.startswith("lungbook.")
    if type(value) in (list, tuple):
        yield from value
    elif type(value) in (set, frozenset):
        yield from sorted(map(compute_fingerprint, value))
    elif type(value) is dict:
        yield from value.items()
    elif torch and isinstance(value, torch.Tensor):
        yield str(value.dtype), tuple(value.shape), value.requires_grad, vars(value)
        yield value._backward_hooks, value._post_accumulate_grad_hooks
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    elif is_lungbook and hasattr(value, "__fingerprint__"):
        yield from value.__fingerprint__()
    elif is_lungbook and dataclasses.is_dataclass(value):
        yield from (getattr(value, f.name) for f in dataclasses.fields(value) if f.compare)
    else:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # The name of a compiled or wrapped function.
            yield reduced, sys.modules[getattr(value, "__module__", None) or "builtins"]
        else:
            yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)


def _check_trusted(module_name: str, name: str) -> None:
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
    is_standard = package in sys.stdlib_module_names and file.startswith(sys.base_prefix)
    is_generated = package.startswith("namedtuple_")
    if not (
        is_standard or is_generated or package in ("lungbook", "typing_extensions", *LIBRARIES)
    ):
        raise UnhashableError(f"{name} is your own code")


_STAMPS_AT_IMPORT = _stat_source_files()

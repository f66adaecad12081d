"""Compiling a numba kernel once, and running its machine code from a disk cache after that.

numba's own cache needs numba imported, which takes longer than a small job, and it misses changes to
helpers in other files. This one is keyed by all of the kernels' source and checks what it reads.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import tempfile
import threading
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from follmer.kernels.cpu import chip

Argument = np.ndarray | int | float

_ENTRY = "follmer_kernel"
_DIGEST_BYTES = 32
# numba's functions first take two places to write to: for their result, and for an exception.
_UNREAD = (ctypes.c_void_p * 1)()
# numpy's C ABI puts an array's data pointer right after the object's header. Reading it there is several
# times quicker than `array.ctypes.data`, which would take longer than a small launch itself.
_DATA, _at = object.__basicsize__, ctypes.c_void_p.from_address
_compiling = threading.Lock()
_scratch = threading.local()
# A fork waits for a compilation to end, since the child would otherwise inherit the lock and LLVM half used.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


class Kernel:
    """A function of `source/`, called with arrays for its pointers. The call releases the GIL."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name
        self._function: Any = None

    def __call__(self, *arguments: Argument) -> None:
        if self._function is None:
            self._load(arguments)
        self._function(
            _UNREAD, _UNREAD, *[_at(id(a) + _DATA) if isinstance(a, np.ndarray) else a for a in arguments]
        )

    def intermediate_code(self) -> str:
        """The kernel's LLVM IR, from numba. Its annotations give the signature."""
        lanes = importlib.import_module(f"{__package__}.source.lanes")
        module = importlib.import_module(f"{__package__}.source.{self.module}")
        return lanes.lower(getattr(module, self.name), _ENTRY)

    def _load(self, arguments: tuple[Argument, ...]) -> None:
        with _compiling:
            if self._function is not None:
                return
            machine = target_machine(llvm.get_process_triple(), chip.NAME, chip.FEATURES)
            file = _cache_folder() / f"{self.name}-{_fingerprint()}.bin"
            code = _read(file)
            if code is None:
                code = machine.emit_object(llvm.parse_assembly(self.intermediate_code()))
                _write(file, code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *map(_c_type, arguments))
            self._function = signature(self._engine.get_function_address(_ENTRY))


def address(array: np.ndarray) -> int:
    return _at(id(array) + _DATA).value or 0


def target_machine(triple: str, name: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, codemodel="jitdefault", jit=True)


def aligned_zeros(count: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector load straddles two."""
    size = 4 * count
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(np.float32)


def scratch(count: int) -> np.ndarray:
    """Zeros for one launch. Each thread keeps its memory for the next."""
    kept = getattr(_scratch, "kept", None)
    if kept is None or len(kept) < count:
        kept = _scratch.kept = aligned_zeros(count)
    else:
        kept[:count].view(np.uint8).fill(0)
    return kept


def _c_type(argument: Argument) -> type:
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p
    return ctypes.c_double if isinstance(argument, float) else ctypes.c_int64


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FOLLMER_CACHE_DIR") or Path(home, "follmer"))


@functools.cache
def _fingerprint() -> str:
    here = Path(__file__).parent
    files = sorted([*here.parent.glob("*.py"), *here.rglob("*.py")])
    toolchain = f"{llvmlite.__version__} {llvm.get_process_triple()} {chip.NAME} {chip.FEATURES}"
    return sha256(b"".join([toolchain.encode(), *(file.read_bytes() for file in files)])).hexdigest()[:24]


def _read(file: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write(file: Path, code: bytes) -> None:
    # Without a writable cache, each process compiles for itself.
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(sha256(code).digest() + code)
        os.replace(partial.name, file)

"""Compile kernels to cubins with numba-cuda, and cache them on disk. It needs no GPU.

The compiler runs in a process of its own. In a thread, it would hold the GIL for many seconds.
Cubins are used instead of PTX because JetPack's driver may be older than the compiler.
"""

import hashlib
import json
import math
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dmsr_ros.inference.backend import BackendError
from dmsr_ros.inference.cache import get_cache_directory, read_cache_file, write_cache_file
from dmsr_ros.utils.jit import compute_fingerprint
from dmsr_ros.utils.kernels import Kernel, store_minimum

COMPILE_TIMEOUT_S = 1800
_COMPILER_LOCK = threading.Lock()  # a second request waits, and then finds the cache filled
Capability = tuple[int, int]  # such as 8, 7 for an Orin


class KernelSignature(NamedTuple):
    """A kernel, and the Numba type of the tuple of its arguments."""

    kernel: Kernel
    argument_type: Any


class Cubin(NamedTuple):
    """The machine code of one kernel. Its parameters are height, width and the arguments."""

    entry_name: str
    parameter_sizes: list[int]  # bytes
    image: bytes


def compile_kernels(signatures: Sequence[KernelSignature], capability: Capability) -> list[Cubin]:
    """Return a cubin for each signature, from the cache or else from the compiler.

    Raises `BackendError` if numba-cuda is missing, or cannot compile a kernel.
    """
    with _COMPILER_LOCK:
        return _load_or_compile(signatures, capability)


def _load_or_compile(signatures: Sequence[KernelSignature], capability: Capability) -> list[Cubin]:
    paths = [_get_cubin_path(signature, capability) for signature in signatures]
    cubins = {}
    for path in paths:
        with suppress(OSError, BackendError):
            header, _, image = read_cache_file(path).partition(b"\0")
            cubins[path] = Cubin._make([*json.loads(header), image])
    pairs = zip(paths, signatures, strict=True)
    if missing := {path: signature for path, signature in pairs if path not in cubins}:
        process = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import _serve_request; _serve_request()"],
            input=pickle.dumps((missing, capability)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=COMPILE_TIMEOUT_S,
            start_new_session=True,  # it completes the cache even after Ctrl-C
            check=False,
        )
        if process.returncode:
            cause = process.stderr.decode(errors="replace").strip()[-2000:]
            raise BackendError(f"the CUDA compiler exited with {process.returncode}: {cause}")
        cubins.update(pickle.loads(process.stdout))
    return [cubins[path] for path in paths]


def compile_kernel(signature: KernelSignature, capability: Capability) -> tuple[str, Cubin]:
    """Return the PTX and the cubin of a kernel. It alters numba-cuda for the whole process."""
    cuda, kernel = _import_numba_cuda(), _convert_function(signature.kernel)
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba.cuda import dispatcher, types

    # Functions that a kernel calls are otherwise compiled for the GPU that is present.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)

    def run_thread(height: int, width: int, arguments: tuple[Any, ...]) -> None:
        x, y = cuda.grid(2)
        if y < height and x < width:
            kernel(y, x, *arguments)

    run_thread.__qualname__ = signature.kernel.__name__  # the name that profilers show
    parameters = types.int64, types.int64, signature.argument_type
    ptx = cuda.compile_ptx(run_thread, parameters, cc=capability)[0]
    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    image = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code
    name, _, declaration = ptx.split(".entry ")[1].split(")")[0].partition("(")
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declaration)]
    return ptx, Cubin(name, sizes, bytes(image))


def _get_cubin_path(signature: KernelSignature, capability: Capability) -> Path:
    kernel, argument_type = signature
    # A named tuple's type prints without its field names, but their order is compiled in.
    fields = [getattr(each, "fields", ()) for each in argument_type]
    key = repr((compute_fingerprint(kernel), str(argument_type), fields)).encode()
    digest = hashlib.sha256(key + Path(__file__).read_bytes()).hexdigest()
    name = "{}-sm{}{}-{}.cubin".format(kernel.__name__.strip("_"), *capability, digest[:16])
    return get_cache_directory() / "kernels" / name


def _import_numba_cuda() -> Any:
    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 refers to it, and NumPy 2.5 removed it
        setattr(np, "row_stack", np.vstack)  # noqa: B010
    import numba_cuda  # noqa: F401  (without it, `numba.cuda` is Numba's obsolete target)
    from numba import cuda

    return cuda


@cache
def _build_scalar_numpy() -> ModuleType:
    """Return what kernels may use of NumPy. numba-cuda lacks these ufuncs, so they are float32."""
    from numba.cuda import libdevice

    module = ModuleType("scalar_numpy")
    vars(module).update(
        {name: getattr(np, name) for name in ("inf", "nan", "float32", "uint32")},
        **{
            name: getattr(libdevice, f"{name}f")
            for name in ("ceil", "floor", "log", "rint", "sqrt")
        },
        **{"arctan": libdevice.atanf, "isnan": math.isnan, "minimum": min},
    )
    return module


@cache
def _convert_function(function: FunctionType) -> Any:
    """Return a device function that calls device functions, without the CPU's compiler options."""
    cuda = _import_numba_cuda()

    def store_atomic_minimum(image: Any, y: int, x: int, value: int) -> None:
        cuda.atomic.min(image, (np.int64(y), np.int64(x)), np.uint32(value))

    if function is store_minimum:
        return cuda.jit(store_atomic_minimum, device=True)
    scope, code = function.__globals__ | {"np": _build_scalar_numpy()}, function.__code__
    for name in code.co_names:
        if isinstance(scope.get(name), FunctionType):
            scope[name] = _convert_function(scope[name])
    return cuda.jit(FunctionType(code, scope), device=True)


def _serve_request() -> None:
    """Read the pickled request of `compile_kernels`, and write its pickled cubins."""
    os.nice(10)
    signatures, capability = pickle.load(sys.stdin.buffer)
    output, sys.stdout, cubins = sys.stdout.buffer, sys.stderr, {}
    for path, signature in signatures.items():
        try:
            cubins[path] = cubin = compile_kernel(signature, capability)[1]
        except Exception as error:
            sys.exit(f"{signature.kernel.__name__}: {type(error).__name__}: {error}"[:2000])
        with suppress(OSError):
            write_cache_file(path, json.dumps(cubin[:2]).encode() + b"\0" + cubin.image)
    pickle.dump(cubins, output)

"""llama.cpp's CPU kernels, called in the libraries that `llama-cpp-python` compiles.

They take float32 inputs and quantize them, as they do in llama.cpp.
"""

import ctypes
import functools
import importlib.util
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

#: The nearest of ggml's types to each kind of scheme.
_TYPES = {"int4": "q4_0", "int8": "q8_0", "w8a8": "q8_0", "nvfp4": "nvfp4", "mxfp4": "mxfp4"}
#: Room for the descriptions of a graph's tensors; their data is elsewhere.
_CONTEXT_BYTES = 1 << 20


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
#: The result, then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (_P, _ContextOptions),
    "free": (None, _P),
    "blck_size": (c_int64, c_int),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "new_tensor": (_P, _P, c_int, c_int, POINTER(c_int64)),
    "view_2d": (_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t),
    **dict.fromkeys(("add", "mul", "mul_mat", "swiglu_split"), (_P, _P, _P, _P)),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_get_device": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def type_for(scheme: str) -> str | None:
    return _TYPES.get(scheme.split("-", maxsplit=1)[0]) if is_installed() else None


class _Library:
    """Has each of `_SIGNATURES` as a method."""

    def __init__(self) -> None:
        importlib.import_module("llama_cpp._logger").set_verbose(False)
        self._library = importlib.import_module("llama_cpp._ggml").libggml
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, torch.get_num_threads())

    def __getattr__(self, name: str) -> Any:
        function = ctypes.CFUNCTYPE(*_SIGNATURES[name])((f"ggml_{name}", self._library))
        setattr(self, name, function)
        return function

    def buffer_types(self) -> list[int]:
        """From the fastest: the first ones repack weights for this CPU."""
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), name)
        extra = ctypes.CFUNCTYPE(POINTER(_P), _P)(address)(self.backend_get_device(self.backend))
        return [*iter(iter(extra).__next__, None), self.backend_cpu_buffer_type()]


_library = functools.cache(_Library)


def type_number(name: str) -> int:
    return int(importlib.import_module("gguf").GGMLQuantizationType[name.upper()])


def quantize(matrices: torch.Tensor, kind: str) -> torch.Tensor:
    """The bytes of each row in one of ggml's types."""
    ggml, number, columns = _library(), type_number(kind), matrices.shape[-1]
    if columns % ggml.blck_size(number):
        raise ValueError(f"{kind} needs a multiple of {ggml.blck_size(number)} columns")
    values = matrices.float().contiguous()
    codes = torch.empty(*values.shape[:-1], ggml.row_size(number, columns), dtype=torch.uint8)
    rows = values.numel() // columns
    ggml.quantize_chunk(number, values.data_ptr(), codes.data_ptr(), 0, rows, columns, None)
    return codes


class _Context:
    """Owns some tensors and their memory."""

    def __init__(self) -> None:
        self.handle = _library().init(_ContextOptions(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, _library().free, self.handle)

    def tensor(self, kind: str, shape: Sequence[int]) -> int:
        sizes = (c_int64 * len(shape))(*reversed(shape))
        return int(_library().new_tensor(self.handle, type_number(kind), len(shape), sizes))

    def allocate(self, buffer_type: int) -> None:
        buffer = _library().backend_alloc_ctx_tensors_from_buft(self.handle, buffer_type)
        weakref.finalize(self, _library().backend_buffer_free, buffer)


def _fill(tensor: int, values: torch.Tensor) -> None:
    values = values.contiguous()
    _library().backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)


class Matrices:
    """A matrix or a stack of them, in the first kind of memory that can multiply it."""

    def __init__(self, codes: torch.Tensor, kind: str, columns: int) -> None:
        self.shape = (*codes.shape[:-1], columns)
        ggml, trial = _library(), _Context()
        for buffer_type in ggml.buffer_types():
            self._context = _Context()
            self.tensor = self._context.tensor(kind, self.shape)
            self._context.allocate(buffer_type)
            operands = trial.handle, self.tensor, trial.tensor("f32", (1, 1, columns))
            if codes.ndim == 2:
                product = ggml.mul_mat(*operands)
            else:
                product = ggml.mul_mat_id(*operands, trial.tensor("i32", (1, 1)))
            if ggml.backend_supports_op(ggml.backend, product):
                break
        _fill(self.tensor, codes)


class Graph:
    """Calling it computes `build(context, *inputs)`, a float32 tensor of `shape`."""

    def __init__(
        self, build: Callable[..., int], inputs: Sequence[torch.Tensor], shape: Sequence[int]
    ) -> None:
        ggml = _library()
        self._build, self._shape, self._context = build, shape, _Context()  # `build` holds weights.
        inputs = [
            values.float() if values.is_floating_point() else values.int() for values in inputs
        ]
        tensors = [
            self._context.tensor("f32" if values.is_floating_point() else "i32", values.shape)
            for values in inputs
        ]
        self._output = build(self._context.handle, *tensors)
        graph = ggml.new_graph(self._context.handle)
        ggml.build_forward_expand(graph, self._output)
        self._context.allocate(ggml.backend_cpu_buffer_type())
        for tensor, values in zip(tensors, inputs, strict=True):
            _fill(tensor, values)
        self._compute = functools.partial(ggml.backend_graph_compute, ggml.backend, graph)

    def __call__(self) -> None:
        self._compute()

    def result(self) -> torch.Tensor:
        y = torch.empty(*self._shape)
        _library().backend_tensor_get(self._output, y.data_ptr(), 0, y.nbytes)
        return y


def linear(weight: Matrices, x: torch.Tensor) -> Graph:
    def build(context: int, inputs: int) -> int:
        return int(_library().mul_mat(context, weight.tensor, inputs))

    return Graph(build, [x], (len(x), weight.shape[0]))


def moe(
    stacks: Sequence[Matrices], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> Graph:
    """`stacks` are gate, up and down. The graph is the one that llama.cpp builds."""
    ggml, (tokens, hidden), top_k = _library(), x.shape, ids.shape[1]

    def build(context: int, inputs: int, experts: int, factors: int) -> int:
        gate, up = (ggml.mul_mat_id(context, stack.tensor, inputs, experts) for stack in stacks[:2])
        rows = ggml.mul_mat_id(
            context, stacks[2].tensor, ggml.swiglu_split(context, gate, up), experts
        )
        rows, row_bytes = ggml.mul(context, rows, factors), hidden * torch.float32.itemsize
        slots = [
            ggml.view_2d(context, rows, hidden, tokens, top_k * row_bytes, slot * row_bytes)
            for slot in range(top_k)
        ]
        return int(functools.reduce(functools.partial(ggml.add, context), slots))

    return Graph(build, [x[:, None], ids, weights[..., None]], x.shape)

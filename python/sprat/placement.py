"""Which of a layer's experts go on the GPU."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sprat import _core, devices
from sprat.activation import Activation, native_activation
from sprat.errors import Error, explained
from sprat.experts import Expert, StoredExperts, gather
from sprat.weight import Weight

#: A count, a list of ids, a mask of truth values, or "auto". As text, see `parse_gpu_experts`.
GpuExperts = int | str | Sequence[int] | Sequence[bool] | torch.Tensor

#: The tokens that `auto` makes room for, unless it is told.
DEFAULT_CONTEXT = 8192
#: For what the caller cannot count: kernels that load later, library workspaces, graphs.
_SLACK_BYTES = 384 << 20
_FORMS = "a count such as 32, ids such as 1,4,6 or [3], a mask such as true,false,true, or auto"


class LayerSize(NamedTuple):
    """What `experts_that_fit` needs to know of a layer."""

    largest: Expert
    experts: int
    activation: str | Activation = "silu"

    @classmethod
    def of(
        cls,
        stored: StoredExperts,
        experts: Sequence[int] | None = None,
        intermediate: slice | range | None = None,
    ) -> LayerSize:
        """Of the layer that `Moe` would build from the same arguments."""
        matrices = stored["gate"], stored["up"], stored["down"]
        biases = stored["gate_bias"], stored["up_bias"], stored["down_bias"]
        return cls.among(gather(matrices, biases, experts, intermediate), stored["activation"])

    @classmethod
    def among(cls, experts: Sequence[Expert], activation: str | Activation) -> LayerSize:
        largest = max(experts, key=lambda e: sum(w.nbytes for w in e.weights if w))
        return cls(largest, len(experts), activation)

    def converted(self, convert: Callable[[Weight], Weight]) -> LayerSize:
        """Once every weight has been converted, for the price of converting one expert."""
        gate, up, down = self.largest.weights
        weights = gate and convert(gate), convert(up), convert(down)
        return self._replace(largest=self.largest._replace(weights=weights))


def parse_gpu_experts(text: str) -> GpuExperts:
    """A flag's or a variable's value: "auto", "32", "1,4,6", "[3]" or "true,false,true"."""
    words = text.strip().lower()
    if words == "auto":
        return words
    try:
        value: GpuExperts = json.loads(f"[{words}]" if "," in words and "[" not in words else words)
    except ValueError:
        value = ""
    if type(value) not in (int, list):
        raise Error(f"gpu_experts is {text!r}, needed {_FORMS}")
    return value


def checked(gpu_experts: GpuExperts) -> int | str | list[int] | list[bool]:
    """The same in plain values, with all that can be refused before a layer is known."""
    value: Any = parse_gpu_experts(gpu_experts) if isinstance(gpu_experts, str) else gpu_experts
    value = value.tolist() if hasattr(value, "tolist") else value
    if value == "auto":
        return "auto"
    with explained(f"gpu_experts is {gpu_experts!r}, needed {_FORMS}"):
        entries = list(value) if isinstance(value, Iterable) else [value]
        entries = [entry.item() if hasattr(entry, "item") else entry for entry in entries]
        numbers = [operator.index(entry) for entry in entries]
    truth_values = sum(isinstance(entry, bool) for entry in entries)
    if isinstance(value, Iterable) and truth_values in (0, len(entries)):
        return entries if truth_values else numbers
    if truth_values or numbers[0] < 0:
        raise Error(f"gpu_experts is {gpu_experts!r}, needed {_FORMS}")
    return numbers[0]


def ids_of(gpu_experts: int | list[int] | list[bool], experts: int) -> list[int]:
    """In a layer of that many. A count takes the first ones, or all if there are fewer."""
    if isinstance(gpu_experts, int):
        return list(range(min(gpu_experts, experts)))
    if gpu_experts and isinstance(gpu_experts[0], bool):
        if len(gpu_experts) != experts:
            raise Error(f"gpu_experts is a mask of {len(gpu_experts)}, needed one of {experts}")
        return [expert for expert, is_on_gpu in enumerate(gpu_experts) if is_on_gpu]
    if strays := [expert for expert in gpu_experts if not 0 <= expert < experts]:
        raise Error(f"gpu_experts lists {strays[0]}, needed numbers from 0 to {experts - 1}")
    if len(set(gpu_experts)) < len(gpu_experts):
        raise Error("gpu_experts lists an expert twice; a mask needs truth values, not 0 and 1")
    return sorted(gpu_experts)


def free_bytes(device: torch.device) -> int:
    """What torch can still allocate on a GPU, within any cap that the process has set itself."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    cap = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(min(free, cap - torch.cuda.memory_reserved(device)))


def experts_that_fit(
    layers: Sequence[LayerSize],
    device: devices.DeviceLike = "cuda",
    reserved_bytes: int = 0,
    tokens: int = DEFAULT_CONTEXT,
    top_k: int = 8,
) -> int:
    """How many experts of each layer the GPU's free memory holds.

    It leaves `reserved_bytes`, and room for a call with that many tokens and routes for each.
    """
    gpu = devices.resolve(device)
    if gpu.type != "cuda":
        raise Error(f"cannot fit experts on {gpu}; needed a GPU")
    # torch's allocator rounds each layer's memory up, by 2 MB at most.
    room = free_bytes(gpu) - reserved_bytes - _SLACK_BYTES - (len(layers) << 21)
    sizes = [(e.native(), count, native_activation(function)) for e, count, function in layers]
    return _core.experts_that_fit(sizes, gpu.index, max(room, 0), tokens, top_k)

"""Decides from the tensor headers where each tensor goes, before any weight is read."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from sprat.checkpoint import Checkpoint
from sprat.errors import Error
from sprat.hosts.transformers.expert_plan import match_experts
from sprat.hosts.transformers.host_experts import HostExperts
from sprat.hosts.transformers.names import Names, Target
from sprat.tensors import FLOAT_TYPES, dtype_of

#: The classes that compute exactly x W^T + b. Other subclasses of nn.Linear do more, and stay.
_LINEAR_CLASSES = frozenset({"Linear", "Conv1D", "FalconLinear"})


@dataclass
class Layer:
    """A linear module that sprat replaces."""

    path: str
    shape: tuple[int, int]  #: [outputs, inputs].
    is_transposed: bool  #: The module holds [inputs, outputs], as GPT-2's Conv1D does.
    quantized: str | None = None  #: The checkpoint's module, if it is stored quantized.
    plain: str | None = None  #: Its tensor otherwise; None if transformers derives the matrix.
    is_loaded: bool = False  #: transformers loads that tensor too, for a tied embedding.

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class StandIn(NamedTuple):
    """What transformers is shown of a tensor whose values it does not need."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Plan:
    """Accounts for every stored tensor: sprat packs it, or transformers loads or judges it."""

    def __init__(
        self, skeleton: PreTrainedModel, experts: dict[str, HostExperts], checkpoint: Checkpoint
    ) -> None:
        self._skeleton = skeleton
        self._checkpoint = checkpoint
        self.names = Names(skeleton)
        self._in_float32 = [
            re.compile(glob.replace("*", ".*")) for glob in skeleton._get_dtype_plan(skeleton.dtype)
        ]
        #: By the key of the module's weight.
        self.layers = {
            f"{path}.weight": _layer(path, module)
            for path, module in skeleton.named_modules(remove_duplicate=False)
            if type(module).__name__ in _LINEAR_CLASSES and hasattr(module, "weight")
        }
        #: Stored tensors that transformers loads, and quantized modules whose bias it loads.
        self.host_tensors: list[str] = []
        self.host_biases: list[str] = []
        #: Quantized routers, whose matrix transformers gets dequantized.
        self.host_matrices: list[str] = []
        self.stand_ins: dict[str, StandIn] = {}
        self._stored_as: dict[str, str] = {}
        self._expert_keys: set[str] = set()

        self.expert_layers = match_experts(experts, checkpoint, self.names)
        self._expert_blocks = {path.rpartition(".")[0] for path in experts}
        of_experts = self._place_experts()
        for module in checkpoint.modules:
            if module not in of_experts:
                self._place_quantized(module)
        # A layer that the model pins to float32 is delicate, and its code often reads the matrix.
        self.layers = {
            key: layer
            for key, layer in self.layers.items()
            if layer.quantized or not self._is_pinned(key)
        }
        for name in checkpoint.unquantized_tensors:
            if name not in of_experts:
                self._place_plain(name)
        self._follow_ties()

    def _place_experts(self) -> set[str]:
        """Returns the stored modules and tensors that this accounts for."""
        placed: set[str] = set()
        for host, prefix in self.expert_layers:
            placed.update(*self._checkpoint.native.expert_contents(prefix))
            for key in (f"{host.path}.{parameter}" for parameter in host.parameters):
                self._stand_in_for(key, key)
                self._expert_keys.add(key)
        return placed

    def _place_quantized(self, module: str) -> None:
        name = f"{module}.weight"
        target = self.names.target(name)
        if target.key not in self.names.state:
            self.stand_ins[name] = StandIn((), self._skeleton.dtype)
            return
        layer, path = self.layers.get(target.key), target.key.rpartition(".")[0]
        if layer is None and not self._is_router(target.key):
            kind = type(self._skeleton.get_submodule(path)).__name__
            raise Error(f"{module} is quantized, but it is {kind} in this model; needed a Linear")
        if target.is_converted:
            raise Error(f"{module} is quantized, but this model splits, joins or permutes it")
        if layer is None:
            self._claim(name, target.key)
            self.host_matrices.append(module)
        else:
            layer.quantized = module
            self._stand_in_for(name, target.key)
        if (bias := self._checkpoint.bias(module)) is not None:
            if f"{path}.bias" in self.names.state:
                self.host_biases.append(module)
            elif bias.any():  # Some producers store zeros for a layer without a bias.
                raise Error(f"{module}.bias is stored, but this model's layer has no bias")

    def _place_plain(self, name: str) -> None:
        target = self.names.target(name)
        if target.key not in self.names.state:
            self.stand_ins[name] = StandIn((), self._skeleton.dtype)
            return
        if target.key in self._expert_keys:
            raise Error(f"{name} is stored for {target.key}, beside the experts that sprat found")
        self._check(name, target)
        if target.key in self.layers and not target.is_converted:
            self.layers[target.key].plain = name
            self._stand_in_for(name, target.key)
        else:
            self.host_tensors.append(name)
            if not target.is_converted:
                self._claim(name, target.key)

    def _follow_ties(self) -> None:
        """A tied layer that is not stored, most often the head, takes its partner's matrix."""
        groups: dict[str, list[str]] = defaultdict(list)
        for key, source in self._skeleton.all_tied_weights_keys.items():
            groups[source].append(key)
        for source, tied in groups.items():
            keys = [source, *tied]
            stored = [key for key in keys if key in self._stored_as]
            if not stored:
                continue
            partner = self.layers.get(stored[0])
            for key in keys:
                if key in self.layers and key not in stored:
                    if partner is not None and partner.quantized:
                        self.layers[key].quantized = partner.quantized
                    else:
                        self.layers[key].plain = self._stored_as[stored[0]]
                        self.layers[key].is_loaded = partner is None
            if any(key not in self.layers for key in keys):
                # An embedding must never be tied to a stand-in.
                for key in filter(self.layers.__contains__, stored):
                    del self.stand_ins[self._stored_as[key]]
                if partner is not None and partner.plain:
                    self.host_tensors.append(partner.plain)

    def _check(self, name: str, target: Target) -> None:
        stored, needed = self._checkpoint.native.tensor(name), self.names.state[target.key]
        if needed.is_floating_point() and dtype_of(stored) not in (*FLOAT_TYPES, torch.float64):
            raise Error(f"{name}: found {stored.dtype} with no scale, needed a 16- or 32-bit float")
        if not target.is_converted and stored.shape != list(needed.shape):
            raise Error(f"{name}: found the shape {stored.shape}, needed {list(needed.shape)}")

    def _stand_in_for(self, name: str, key: str) -> None:
        self._claim(name, key)
        # In the type that transformers will ask for, because a cast would make it dense.
        needed = self.names.state[key]
        dtype = torch.float32 if self._is_pinned(key) else needed.dtype
        self.stand_ins[name] = StandIn(tuple(needed.shape), dtype)

    def _claim(self, name: str, key: str) -> None:
        if self._stored_as.setdefault(key, name) != name:
            raise Error(f"{self._stored_as[key]} and {name} are both stored for the model's {key}")

    def _is_router(self, key: str) -> bool:
        """A matrix of a module that stands beside fused experts."""
        return key.endswith(".weight") and key.rsplit(".", 2)[0] in self._expert_blocks

    def _is_pinned(self, key: str) -> bool:
        return any(pattern.search(key) for pattern in self._in_float32)


def _layer(path: str, module: torch.nn.Module) -> Layer:
    rows, columns = module.get_parameter("weight").shape
    is_transposed = type(module).__name__ == "Conv1D"
    return Layer(path, (columns, rows) if is_transposed else (rows, columns), is_transposed)

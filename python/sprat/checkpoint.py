"""A published model's config and tensors."""

import json
import os
from typing import Any, NamedTuple

import torch

from sprat import _core
from sprat.activation import activation_of
from sprat.devices import DeviceLike
from sprat.experts import StoredExperts
from sprat.hub import ModelFiles
from sprat.linear import Linear
from sprat.moe import Moe
from sprat.tensors import copy_of
from sprat.weight import Weight


class KvScales(NamedTuple):
    """The float32 scales of one attention module's FP8 cache: one value, or one per KV head."""

    key: torch.Tensor
    value: torch.Tensor


class Checkpoint:
    """A folder or a hub id, mapped and validated. Opening one reads no tensor data."""

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None) -> None:
        files = ModelFiles(model, revision)
        _core.Checkpoint.dialect_of(files.folder)  # Refuses a format before its download.
        self.folder = files.fetch_weights()
        self.native = _core.Checkpoint(self.folder)

    @property
    def dialect(self) -> str:
        """Such as "gptq", "awq" or "compressed-tensors"; "none" for an unquantized model."""
        return self.native.dialect

    @property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        return dict(json.loads(self.native.config))

    @property
    def modules(self) -> list[str]:
        """The quantized modules, experts one by one."""
        return self.native.modules

    @property
    def unquantized_tensors(self) -> list[str]:
        """All tensors but those of quantized modules and cache scales."""
        return self.native.unquantized_tensors

    @property
    def expert_layers(self) -> list[str]:
        """The prefixes of routed experts, such as "model.layers.0.mlp.experts"."""
        return self.native.expert_layers

    def weight(self, module: str) -> Weight:
        """A quantized module's weight, or a plain `<module>.weight` matrix as it is stored."""
        return Weight.read(lambda: self.native.weight(str(module)))

    def bias(self, module: str) -> torch.Tensor | None:
        """A module's bias in float32, if it has one."""
        return _as_bias(self.native.bias(str(module)))

    def experts(self, prefix: str) -> StoredExperts:
        """The experts under a prefix, as keyword arguments of `Moe` and `reference.moe`."""

        def weight(native: _core.Weight) -> Weight:
            name = native.name
            return Weight(native, lambda: self.native.weight(name))

        experts, activation, weight_on_input = self.native.experts(str(prefix))
        return StoredExperts(
            gate=[weight(gate) for expert in experts if (gate := expert.gate)] or None,
            up=[weight(expert.up) for expert in experts],
            down=[weight(expert.down) for expert in experts],
            gate_bias=[_as_bias(expert.gate_bias) for expert in experts],
            up_bias=[_as_bias(expert.up_bias) for expert in experts],
            down_bias=[_as_bias(expert.down_bias) for expert in experts],
            activation=activation_of(activation),
            weight_on_input=weight_on_input,
        )

    def kv_scales(self, attention: str) -> KvScales | None:
        """The cache scales stored for a module such as "model.layers.0.self_attn", if any."""
        if (stored := self.native.kv_scales(str(attention))) is None:
            return None
        return KvScales._make(torch.tensor(s, dtype=torch.float32, device="cpu") for s in stored)

    def tensor(self, name: str) -> torch.Tensor:
        """A copy of any stored tensor."""
        return copy_of(self.native.tensor(str(name)))

    def linear(self, module: str, device: DeviceLike = "cpu", activations: str = "auto") -> Linear:
        """A module as a layer, with its stored bias."""
        layer = Linear(self.weight(module), self.bias(module), device, activations)
        self.native.release_pages()
        return layer

    def moe(
        self, prefix: str, device: DeviceLike = "cpu", activations: str = "auto", **options: Any
    ) -> Moe:
        """The experts under a prefix as a layer, with their biases and the config's activation.

        `options` are those of `Moe`, such as `experts` and `intermediate`.
        """
        arguments: dict[str, Any] = {**self.experts(prefix), **options}
        layer = Moe(device=device, activations=activations, **arguments)
        self.native.release_pages()
        return layer

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.folder)!r}, dialect={self.dialect!r})"


def _as_bias(values: list[float]) -> torch.Tensor | None:
    return torch.tensor(values, dtype=torch.float32, device="cpu") if values else None

"""The mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sprat import _core, devices, ops
from sprat.activation import Activation, activation_of, native_activation
from sprat.errors import Error
from sprat.experts import Biases, Matrices, gather
from sprat.packed_layer import PackedLayer
from sprat.tensors import FLOAT_TYPES, describe, dtype_name

_ID_TYPES = (torch.int32, torch.int64)


class MoeLaunch(NamedTuple):
    """What a call of a mixture-of-experts layer runs."""

    activations: str  #: "wide", "declared" or "int8".
    kernel: str  #: For people to read.


class Moe(PackedLayer[_core.Moe]):
    """y[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t]), packed for one device.

    An expert is down(activation(gate(x), up(x))). `gate`, `up`, `down` and their biases each list
    one entry per expert: a `Weight` in any format, or a plain tensor. `gate` is None for an ungated
    activation. With `weight_on_input`, the routing weight multiplies x and not the result.

    For expert parallelism, `experts` lists the ones to keep, and ids then count along that list.
    For tensor parallelism, `intermediate` is the range of that width to keep. Either way, the
    outputs of the ranks add up to that of the whole layer.
    """

    def __init__(
        self,
        gate: Matrices | None = None,
        up: Matrices = (),
        down: Matrices = (),
        activation: str | Activation = "silu",
        device: devices.DeviceLike = "cpu",
        activations: str = "auto",
        *,
        gate_bias: Biases | None = None,
        up_bias: Biases | None = None,
        down_bias: Biases | None = None,
        weight_on_input: bool = False,
        experts: Sequence[int] | None = None,
        intermediate: slice | range | None = None,
    ) -> None:
        kept = gather((gate, up, down), (gate_bias, up_bias, down_bias), experts, intermediate)
        # From a name such as "mlp.experts.0.up_proj".
        first = kept[0].weights[1].name
        super().__init__(first.rsplit(".", 2)[0] if "." in first else "experts", activations)
        self.activation = activation_of(native_activation(activation))
        self.weight_on_input = bool(weight_on_input)
        self.num_experts = len(kept)
        self.schemes = tuple(dict.fromkeys(w.scheme for e in kept for w in e.weights if w))
        self._sources = [expert.source() for expert in kept]
        self._pack_experts([expert.native() for expert in kept], devices.resolve(device))
        self.hidden_features = self._native.hidden_features
        self.intermediate_features = self._native.intermediate_features

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x` is [..., hidden_features]; `ids` and `weights` are [..., top_k].

        An id outside [0, num_experts) is skipped, and a token with no expert gets zeros.
        """
        self._check_input(x, self.hidden_features)
        if not (
            isinstance(ids, torch.Tensor)
            and isinstance(weights, torch.Tensor)
            and ids.dtype in _ID_TYPES
            and weights.dtype in FLOAT_TYPES
            and ids.ndim
            and ids.shape == weights.shape
            and ids.shape[:-1] == x.shape[:-1]
            and ids.device == weights.device == self.device
        ):
            raise Error(
                f"{self.name}: the ids are {describe(ids)} and the weights {describe(weights)}, "
                f"needed int32 or int64 and a float type, both {list(x.shape[:-1])} + [top_k] "
                f"on {self.device}"
            )
        if ops.needs_dispatcher(x, ids, weights):
            y = torch.ops.sprat.moe(x.detach(), ids, weights.detach(), self._handle)
            return ops.without_backward(y, x, weights)
        return ops.run_moe(self._native, x, ids, weights)

    def launch(self, tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16) -> MoeLaunch:
        """What a call with that many tokens, and routes for each, runs."""
        return MoeLaunch(*self._native.launch(tokens, top_k, dtype_name(dtype)))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """The scratch memory that such a call takes."""
        return self._native.workspace_bytes(tokens, top_k)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_features={self.hidden_features}, "
            f"intermediate_features={self.intermediate_features}, "
            f"activation={self.activation.name}, scheme={'+'.join(self.schemes)}, "
            f"activations={self.activations}, device={self.device}"
        )

    def _pack_experts(self, experts: list[_core.Expert], device: torch.device) -> None:
        activation = native_activation(self.activation)
        self._pack(device, _core.Moe, experts, activation, self.weight_on_input)

    def _move(self, device: torch.device, purpose: str) -> None:
        if None in self._sources:
            self._refuse_without_checkpoint(purpose)
        self._pack_experts([source() for source in self._sources if source], device)

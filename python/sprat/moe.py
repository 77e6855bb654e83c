"""The mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sprat import _core, devices, ops, placement
from sprat.activation import Activation, activation_of, native_activation
from sprat.errors import Error, explained
from sprat.experts import Biases, Expert, Matrices, gather
from sprat.packed_layer import PackedLayer
from sprat.tensors import FLOAT_TYPES, describe, dtype_name

_ID_TYPES = (torch.int32, torch.int64)


class MoeLaunch(NamedTuple):
    """What a call of a mixture-of-experts layer runs."""

    activations: str  #: "wide", "declared" or "int8".
    kernel: str  #: For people to read.


class HybridUsage(NamedTuple):
    """What a hybrid layer has done since it was built or last rebalanced."""

    routes: list[int]  #: For each expert.
    cpu_calls: int
    cpu_seconds: float


class Moe(PackedLayer[_core.Moe]):
    """y[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t]), packed for one device.

    An expert is down(activation(gate(x), up(x))). `gate`, `up`, `down` and their biases each list
    one entry per expert: a `Weight` in any format, or a plain tensor. `gate` is None for an ungated
    activation. With `weight_on_input`, the routing weight multiplies x and not the result.

    For expert parallelism, `experts` lists the ones to keep, and ids then count along that list.
    For tensor parallelism, `intermediate` is the range of that width to keep. Either way, the
    outputs of the ranks add up to that of the whole layer.

    On a GPU, `gpu_experts` says which of the kept experts go there: a count, a list of ids, a mask
    or "auto". The others stay in host memory and run on `cpu_threads` threads, pinned to
    `cpu_cores` if given, or stream through the GPU in calls of `stream_from_tokens` or more.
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
        gpu_experts: placement.GpuExperts | None = None,
        cpu_threads: int | None = None,
        cpu_cores: Sequence[int] | None = None,
        stream_from_tokens: int | None = None,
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
        self._route_share = min(len(kept) / len(up), 1)
        self._is_linked = False
        target = devices.resolve(device)
        on_gpu = self._place(gpu_experts, kept, target)
        with explained("cpu_threads, cpu_cores and stream_from_tokens must be whole numbers"):
            self._hybrid = _core.HybridOptions(
                on_gpu, cpu_threads or 0, list(cpu_cores or ()), stream_from_tokens
            )
        self._pack_experts([expert.native() for expert in kept], target, self._hybrid)
        self.hidden_features = self._native.hidden_features
        self.intermediate_features = self._native.intermediate_features

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x` is [..., hidden_features]; `ids` and `weights` are [..., top_k].

        An id outside [0, num_experts) is skipped, and a token with no expert gets zeros.
        """
        self._check_call(x, ids, weights)
        if ops.needs_dispatcher(x, ids, weights):
            y = torch.ops.sprat.moe(x.detach(), ids, weights.detach(), self._handle)
            return ops.without_backward(y, x, weights)
        return ops.run_moe(self._native, x, ids, weights)

    def submit(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> ops.PendingCall:
        """`forward` in two steps. Work that is queued before `result()` overlaps with the CPU's."""
        self._check_call(x, ids, weights)
        return ops.PendingCall(self._native, x.detach(), ids, weights.detach())

    @property
    def gpu_experts(self) -> list[int]:
        """The experts that are on the GPU now."""
        return self._native.gpu_experts()

    @property
    def host_nbytes(self) -> int:
        """The part of `nbytes` that is host memory."""
        return self._native.host_nbytes

    def usage(self) -> HybridUsage:
        """Waits for the GPU. Only a hybrid layer counts anything."""
        usage = self._native.usage()
        return HybridUsage(usage.routes, usage.cpu_calls, usage.cpu_seconds)

    def rebalance(self, most_moves: int | None = None) -> int:
        """Swaps the CPU's busiest experts with the GPU's idlest, and returns how many came over.

        Call it between steps. It waits for the GPU, and captured graphs stay valid.
        """
        most = self.num_experts if most_moves is None else most_moves
        with explained(f"{self.name}: cannot rebalance with most_moves={most_moves!r}"):
            return self._native.rebalance(most, devices.empty_bytes)

    def defer_to(self, following: Moe, experts_per_token: int) -> None:
        """Leaves each token's lightest CPU routes for the output of the layer that follows.

        This changes a model's output. It applies to calls of up to 32 tokens.
        """
        with explained(f"{self.name}: needed another Moe and a count to defer experts"):
            self._native.defer_to(following._native, experts_per_token)
        self._is_linked = following._is_linked = True

    def check(self) -> None:
        """Waits for the GPU, and raises if the CPU half of a call or replay has failed."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._native.check()

    def launch(self, tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16) -> MoeLaunch:
        """What a call with that many tokens, and routes for each, runs."""
        return MoeLaunch(*self._native.launch(tokens, top_k, dtype_name(dtype)))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        """The scratch memory that such a call takes."""
        return self._native.workspace_bytes(tokens, top_k)

    def extra_repr(self) -> str:
        is_hybrid = self.device.type == "cuda" and self.host_nbytes > 0
        placed = f", gpu_experts={len(self.gpu_experts)}" if is_hybrid else ""
        return (
            f"num_experts={self.num_experts}, hidden_features={self.hidden_features}, "
            f"intermediate_features={self.intermediate_features}, "
            f"activation={self.activation.name}, scheme={'+'.join(self.schemes)}, "
            f"activations={self.activations}, device={self.device}{placed}"
        )

    def _check_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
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

    def _place(
        self, gpu_experts: placement.GpuExperts | None, kept: list[Expert], device: torch.device
    ) -> list[int] | None:
        if gpu_experts is None:
            return None
        wanted = placement.checked(gpu_experts)
        if isinstance(wanted, str):
            if device.type == "cpu":
                return None
            wanted = placement.experts_that_fit(
                [placement.LayerSize.among(kept, self.activation)], device
            )
        return placement.ids_of(wanted, len(kept))

    def _pack_experts(
        self, experts: list[_core.Expert], device: torch.device, hybrid: _core.HybridOptions
    ) -> None:
        activation = native_activation(self.activation)
        self._pack(
            device, _core.Moe, experts, activation, self.weight_on_input, self._route_share, hybrid
        )

    def _move(self, device: torch.device, purpose: str) -> None:
        if None in self._sources:
            self._refuse_without_checkpoint(purpose)
        if self._is_linked:
            raise Error(f"{self.name}: cannot {purpose} with deferred experts; load it there")
        hybrid = self._hybrid if device.type == "cuda" else _core.HybridOptions(None, 0, [], None)
        self._pack_experts([source() for source in self._sources if source], device, hybrid)


def rebalance(model: torch.nn.Module, most_moves: int | None = None) -> int:
    """Rebalances each of a model's layers of experts, and returns how many came to the GPU."""
    return sum(layer.rebalance(most_moves) for layer in model.modules() if isinstance(layer, Moe))

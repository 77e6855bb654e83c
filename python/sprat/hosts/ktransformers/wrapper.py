"""`KTMoEWrapper`."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from sprat import _core, devices
from sprat.activation import Activation
from sprat.errors import Error
from sprat.experts import Matrices
from sprat.hosts.ktransformers.arguments import (
    FINE_TUNING,
    SCHEMES,
    STORED_METHODS,
    check_supported,
    checked_map,
    cores_of,
    gpu_slots,
)
from sprat.hosts.ktransformers.checkpoints import open_checkpoint, prefix_of
from sprat.moe import Moe
from sprat.ops import PendingCall
from sprat.weight import Weight

_PLAIN = ("bf16", "fp16", "fp32")


class KTMoEWrapper:
    """The experts of one layer that its host does not run on the GPU.

    Ids name slots. The result is the weighted sum over the slots that the mask leaves to the CPU.
    Tensors are on `device`, which is the current GPU if there is one.
    """

    _latest: ClassVar[weakref.ref[KTMoEWrapper] | None] = None
    _capture_batch_sizes: ClassVar[list[int]] = []

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: torch.Tensor | Sequence[bool] | None = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int | None = None,
        weight_path: str | os.PathLike[str] | None = None,
        chunked_prefill_size: int | None = None,
        cpu_save: bool = False,
        max_deferred_experts_per_token: int | None = None,
        method: str = "AMXINT4",
        numa_nodes: Sequence[int] | None = None,
        mode: str = "inference",
        num_gpu_experts: int | None = None,
        *,
        swiglu_limit: float = 0.0,
        swiglu_alpha: float = 0.0,
        device: devices.DeviceLike | None = None,
        **fine_tuning: object,
    ) -> None:
        self.method = str(method).upper()
        check_supported(self.method, mode, cpu_save, weight_path)
        if unknown := fine_tuning.keys() - FINE_TUNING:
            raise Error(f"KTMoEWrapper has no argument {min(unknown)}")
        self.layer_idx, self.num_experts = layer_idx, num_experts
        self.num_experts_per_tok = num_experts_per_tok
        self.hidden_size, self.moe_intermediate_size = hidden_size, moe_intermediate_size
        self.weight_path, self.chunked_prefill_size = weight_path, chunked_prefill_size
        self.threadpool_count = threadpool_count
        self.max_deferred_experts_per_token = max_deferred_experts_per_token or 0
        if not 0 <= self.max_deferred_experts_per_token <= num_experts_per_tok:
            raise Error(
                f"max_deferred_experts_per_token is {max_deferred_experts_per_token}, "
                f"needed 0 to {num_experts_per_tok}"
            )
        self.device = devices.resolve(devices.default_device() if device is None else device)
        on_gpu = set(gpu_slots(gpu_experts_mask, num_gpu_experts, num_experts))
        self.num_gpu_experts = len(on_gpu)
        self._cpu_slots = [slot for slot in range(num_experts) if slot not in on_gpu]
        self._threads = {"cpu_threads": cpuinfer_threads, "cpu_cores": cores_of(numa_nodes)}
        self._activation = (
            Activation("gpt_oss" if swiglu_alpha else "silu", swiglu_limit, swiglu_alpha or None)
            if swiglu_limit or swiglu_alpha
            else None
        )
        #: The CPU's experts, once they are loaded.
        self.moe: Moe | None = None
        self._is_loaded = False
        self._pending: PendingCall | None = None

        # A model builds its layers in order, which is how one finds the layer before it.
        latest = KTMoEWrapper._latest() if KTMoEWrapper._latest else None
        self._previous = latest if latest is not None and self._can_follow(latest) else None
        self._next: weakref.ref[KTMoEWrapper] | None = None
        if self._previous is not None:
            self._previous._next = weakref.ref(self)
        KTMoEWrapper._latest = weakref.ref(self)

    def load_weights(self, physical_to_logical_map_cpu: torch.Tensor | None = None) -> None:
        """Fills slot p with the checkpoint's expert `map[p]`. A failure leaves what was loaded."""
        checkpoint = open_checkpoint(self.weight_path, anew=self._is_loaded)
        stored = checkpoint.experts(prefix_of(checkpoint, self.layer_idx))
        config = checkpoint.config
        if self.layer_idx >= config.get("text_config", config).get("num_hidden_layers", 2**31):
            self._previous = None  # A draft layer, whose calls do not follow the model's last.
        self._load(dict(stored), physical_to_logical_map_cpu)
        self._checkpoint = checkpoint
        checkpoint.native.release_pages()

    def load_weights_from_tensors(
        self,
        gate_proj: Matrices,
        up_proj: Matrices,
        down_proj: Matrices,
        physical_to_logical_map_cpu: torch.Tensor | None = None,
    ) -> None:
        """The same from dense matrices [experts, outputs, inputs]. It writes no file."""
        experts = {"gate": gate_proj, "up": up_proj, "down": down_proj}
        self._load(experts, physical_to_logical_map_cpu)

    def submit_forward(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        cuda_stream: int | None = None,
    ) -> None:
        """Starts the CPU's experts. Later work on the stream may overwrite the arguments."""
        if not self._is_loaded:
            raise Error(f"layer {self.layer_idx} has no weights; call load_weights first")
        if self.moe is None:
            return
        x = hidden_states.flatten(0, -2)
        ids, weights = topk_ids.flatten(0, -2), topk_weights.flatten(0, -2)
        with self._on(cuda_stream):
            if self.num_gpu_experts:
                ids = self._expert_of_slot[ids.clamp(-1, self.num_experts)]
            self._pending = self.moe.submit(x, ids, weights)

    def sync_forward(
        self, hidden_states: torch.Tensor, cuda_stream: int | None = None
    ) -> torch.Tensor:
        """The result [tokens, hidden]. The stream waits for it, and not the calling thread."""
        pending, self._pending = self._pending, None
        with self._on(cuda_stream):
            if pending is not None:
                return pending.result()
            if self.moe is None and self._is_loaded:
                return torch.zeros_like(hidden_states.flatten(0, -2))
        raise Error(f"layer {self.layer_idx}: sync_forward must follow submit_forward")

    def forward(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        cuda_stream: int | None = None,
    ) -> torch.Tensor:
        self.submit_forward(hidden_states, topk_ids, topk_weights, cuda_stream)
        return self.sync_forward(hidden_states, cuda_stream)

    @staticmethod
    def set_capture_batch_sizes(capture_bs: Sequence[int]) -> None:
        """Only remembered: a call of any size can be captured."""
        KTMoEWrapper._capture_batch_sizes = list(capture_bs)

    @staticmethod
    def get_capture_batch_sizes() -> list[int]:
        return list(KTMoEWrapper._capture_batch_sizes)

    @staticmethod
    def clear_buffer_cache() -> None:
        """There is none: each layer has one buffer for calls of every size."""

    def _can_follow(self, other: KTMoEWrapper) -> bool:
        same = ("weight_path", "hidden_size", "device", "_threads")
        return other.layer_idx < self.layer_idx and all(
            getattr(other, name) == getattr(self, name) for name in same
        )

    def _on(self, stream: int | None) -> contextlib.AbstractContextManager[object]:
        if self.device.type == "cpu" or stream in (None, devices.current_stream(self.device.index)):
            return contextlib.nullcontext()
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(self.device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device))  # type: ignore[no-untyped-call]

    def _load(self, experts: dict[str, Any], slot_map: torch.Tensor | None) -> None:
        logical = checked_map(slot_map, self.num_experts, len(experts["up"]))
        wanted = [logical[slot] for slot in self._cpu_slots]
        if wanted:
            for role in ("gate", "up", "down"):
                if experts[role] is not None:
                    experts[role] = self._weights(role, experts[role], wanted)
            if self._activation is not None:
                experts["activation"] = self._activation
            options = {**experts, **self._threads}
            self.moe = Moe(**options, experts=wanted, device=self.device, gpu_experts=0)
        # The last entry is for every id that names no slot.
        table = torch.full((self.num_experts + 1,), -1, dtype=torch.int32, device="cpu")
        table[self._cpu_slots] = torch.arange(len(wanted), dtype=torch.int32, device="cpu")
        self._expert_of_slot = table.to(self.device)
        self._is_loaded = True
        for wrapper in (self._previous, self):
            if wrapper is not None:
                wrapper._link()

    def _weights(self, role: str, listed: Matrices, wanted: list[int]) -> list[Any]:
        """`listed`, with the wanted entries checked and in the method's format."""
        shape = (self.moe_intermediate_size, self.hidden_size)[:: -1 if role == "down" else 1]
        weights: list[Any] = list(listed)
        for number in set(wanted):
            weight = weights[number]
            if not isinstance(weight, Weight):
                weight = Weight.plain(weight, f"{role}_proj[{number}]")
            if weight.shape != shape:
                raise Error(
                    f"{weight.name}: found the shape {list(weight.shape)}, but hidden_size and "
                    f"moe_intermediate_size make it {list(shape)}"
                )
            if weight.scheme in _PLAIN and self.method in STORED_METHODS:
                raise Error(
                    f"{weight.name} is unquantized, but the method {self.method} is for quantized "
                    "weights; use AMXINT4 or AMXINT8 to quantize them, or BF16"
                )
            if weight.scheme in _PLAIN and (scheme := SCHEMES[self.method]):
                weight = Weight(_core.quantize_plain(weight.native, scheme))
            weights[number] = weight
        return weights

    def _link(self) -> None:
        """Without a next layer to take them, no experts are deferred."""
        following = self._next() if self._next else None
        if following is None or following._previous is not self:
            return
        if self.max_deferred_experts_per_token and self.moe and following.moe:
            self.moe.defer_to(following.moe, self.max_deferred_experts_per_token)

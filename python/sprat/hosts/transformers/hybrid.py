"""Divides a model's experts between a GPU and the CPU."""

import itertools
import logging
import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from sprat import placement
from sprat.errors import Error, explained
from sprat.hosts.transformers import memory
from sprat.hosts.transformers.host_experts import HostExperts
from sprat.moe import Moe

_log = logging.getLogger("sprat")

#: One choice for every layer, or a choice for each layer's path.
ModelGpuExperts = placement.GpuExperts | Mapping[str, placement.GpuExperts]

#: Modules that stand between a block's experts and the residual stream, or scale what it adds.
_AFTER_EXPERTS = re.compile(
    r"post_(feedforward|mlp|moe)_\w*norm|_hc$|hyper_connection|residual_(scale|gate|add)"
)
#: Eager attention's scores grow with the square of a prompt, so it gets room for less by default.
_EAGER_CONTEXT = 2048
#: Unless it is asked otherwise, a model that has room for this much stays on the GPU whole.
_LEAST_CONTEXT = 512
_ROUTE_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class HybridPlan:
    """`load`'s options for hybrid layers, checked against the model before any weight is read."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        experts: dict[str, HostExperts],
        device: torch.device,
        gpu_experts: ModelGpuExperts | None,
        max_context: int | None,
        cpu_threads: int | None,
        deferred: int | None,
    ) -> None:
        self._skeleton, self._experts, self._device = skeleton, experts, device
        self._threads = _count("cpu_threads", cpu_threads, 1)
        self._deferred = _count("max_deferred_experts_per_token", deferred, 0)
        #: The tokens for which `auto` leaves room, and how many of them may come at once.
        self.max_context = _count("max_context", max_context, 1)
        self.max_prompt: int | None = None
        self._was_asked = gpu_experts is not None
        self._ids = None if gpu_experts is None else self._listed(gpu_experts)
        if self._deferred:
            _check_can_defer(skeleton, experts)

    @property
    def needs_budget(self) -> bool:
        return self._ids is None and bool(self._experts) and self._device.type == "cuda"

    def fit(
        self, model: PreTrainedModel, sizes: list[placement.LayerSize], has_fp8_cache: bool
    ) -> None:
        """Chooses the counts, once the linear layers have taken their part of the GPU."""
        config = self._skeleton.config.get_text_config()
        routes = [vars(config).get(name) for name in _ROUTE_COUNTS]
        top_k = next((count for count in routes if isinstance(count, int)), 8)
        itemsize, most = model.dtype.itemsize, max(size.experts for size in sizes)

        def reserve_for(context: int) -> int:
            prompt = self.max_prompt or context
            cache = memory.cached_values(self._skeleton, prompt, context)
            activations = memory.activation_values(self._skeleton, prompt)
            return (
                memory.bytes_on_cpu(model)
                + cache * (1 if has_fp8_cache else itemsize)
                + activations * itemsize
            )

        def count_for(context: int) -> int:
            prompt = self.max_prompt or context
            return placement.experts_that_fit(
                sizes, self._device, reserve_for(context), prompt, top_k
            )

        usual = (
            _EAGER_CONTEXT
            if memory.has_eager_attention(self._skeleton)
            else placement.DEFAULT_CONTEXT
        )
        context = self.max_context or min(
            usual, vars(config).get("max_position_embeddings") or usual
        )
        is_open = not (self._was_asked or self.max_context)
        count = (
            most
            if is_open and count_for(min(context, _LEAST_CONTEXT)) == most
            else count_for(context)
        )
        self._ids = {path: placement.ids_of(count, e.count) for path, e in self._experts.items()}
        if (
            count == 0
            and (lacking := reserve_for(context) - placement.free_bytes(self._device)) > 0
        ):
            raise Error(
                f"{self._device} lacks {lacking / 1e9:.1f} GB for {context} tokens, even "
                "with every expert on the CPU; pass a smaller max_context, or use the device cpu"
            )
        if count < most:
            _log.log(
                logging.INFO if self._was_asked else logging.WARNING,
                "the model is too large for %s, so %d of each layer's %d experts go there and the "
                "rest run on the CPU, which leaves room for %d tokens of context",
                *(self._device, count, most, context),
            )

    def options_for(self, path: str) -> dict[str, Any]:
        """Keyword arguments of `Moe`."""
        return {
            "gpu_experts": None if self._ids is None else self._ids[path],
            "cpu_threads": self._threads,
        }

    def link(self, model: PreTrainedModel) -> None:
        """Each layer defers to the next one that has experts on the CPU, so the last never does."""
        if not self._deferred:
            return
        layers = [m for m in model.modules() if isinstance(m, Moe) and m.host_nbytes > 0]
        for layer, following in itertools.pairwise(layers):
            layer.defer_to(following, self._deferred)

    def _listed(self, gpu_experts: ModelGpuExperts) -> dict[str, list[int]] | None:
        """None for `auto`."""
        if isinstance(gpu_experts, Mapping):
            if odd := set(gpu_experts) ^ set(self._experts):
                raise Error(
                    f"gpu_experts {'lacks' if min(odd) in self._experts else 'names'} {min(odd)}, "
                    "needed the path of each layer of experts and no other"
                )
            wanted = {path: placement.checked(choice) for path, choice in gpu_experts.items()}
        else:
            choice = placement.checked(gpu_experts)
            if choice == "auto":
                return None
            if not self._experts:
                raise Error("gpu_experts is given, but this model has no layers of fused experts")
            wanted = dict.fromkeys(self._experts, choice)
        ids = {}
        for path, choice in wanted.items():
            if isinstance(choice, str):
                raise Error(f"gpu_experts has auto for {path}; auto is for the whole model")
            ids[path] = placement.ids_of(choice, self._experts[path].count)
            if ids[path] and self._device.type != "cuda":
                raise Error("gpu_experts puts experts on a GPU, but the device is cpu; use cuda")
        return ids


def _count(name: str, value: int | None, least: int) -> int | None:
    with explained(f"{name} is {value!r}"):
        if value is not None and operator.index(value) < least:
            raise Error(f"{name} is {value}, needed {least} or more")
    return value


def _check_can_defer(skeleton: PreTrainedModel, experts: dict[str, HostExperts]) -> None:
    """A late sum stands in for the real one only if both are simply added to the residual."""
    hidden = skeleton.get_input_embeddings().embedding_dim
    if not experts:
        raise Error("max_deferred_experts_per_token is given, but this model has no fused experts")
    if (
        skeleton.config.is_encoder_decoder
        or any(layer.shape[1] != hidden for layer in experts.values())
        or any(_AFTER_EXPERTS.search(path) for path, _ in skeleton.named_modules())
    ):
        raise Error(
            f"cannot defer experts in {type(skeleton).__name__}, which does not add their output "
            "straight to one residual stream"
        )

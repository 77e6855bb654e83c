"""`sprat.load`."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel

from sprat import _core, devices
from sprat.checkpoint import Checkpoint
from sprat.errors import Error
from sprat.experts import StoredExperts
from sprat.hosts.policy import reason_to_keep
from sprat.hosts.transformers import fp8_cache, routers
from sprat.hosts.transformers.expert_plan import ExpertLayer, check_experts
from sprat.hosts.transformers.host_experts import find_experts
from sprat.hosts.transformers.host_model import load_host_model
from sprat.hosts.transformers.hybrid import HybridPlan, ModelGpuExperts
from sprat.hosts.transformers.plan import Layer, Plan
from sprat.hosts.transformers.skeleton import build_skeleton, checked_dtype
from sprat.hosts.transformers.weights import experts_of, size_of, weight_of
from sprat.hub import ModelFiles
from sprat.linear import Linear
from sprat.moe import Moe
from sprat.weight import Weight

_log = logging.getLogger("sprat")

#: Threads that check scales. More would wait for the interpreter.
_MOST_READERS = 4
_Read = TypeVar("_Read")

#: Told the weights packed so far, and their total.
Progress = Callable[[int, int], None]


class LayerReport(NamedTuple):
    """What became of one linear layer, or of one layer of experts."""

    scheme: str
    reason: str  #: "as stored", "quantized at load", or why `quantize=` left it alone.


class Loader:
    """`load` in two steps. The first needs only the config, and refuses what it can from that."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        device: devices.DeviceLike = "cpu",
        activations: str = "auto",
        gpu_experts: ModelGpuExperts | None = None,
        max_context: int | None = None,
        cpu_threads: int | None = None,
        max_deferred_experts_per_token: int | None = None,
        kv_cache: str | None = None,
        dtype: torch.dtype | str | None = None,
        attn_implementation: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.device = devices.resolve(device)
        self._scheme = None if quantize is None else str(quantize)
        self._activations = str(activations)
        self._code = None if self._scheme is None else _core.code_of(self._scheme)
        _core.check_activations(self._activations)
        if kv_cache not in (None, "fp8"):
            raise Error(f"unknown kv_cache {kv_cache!r}; use fp8, or leave it out")
        self._has_fp8_cache = kv_cache == "fp8"
        dtype = checked_dtype(dtype)

        self.files = ModelFiles(model, revision, with_code=trust_remote_code)
        if (adapter := self.files.folder / "adapter_config.json").exists():
            raise Error(
                f"{adapter}: found an adapter, which sprat does not apply; merge it into the "
                "weights, and load a folder without this file"
            )
        self._check_not_rounded_twice(_core.Checkpoint.dialect_of(self.files.folder))
        self.skeleton = build_skeleton(
            self.files.host_folder, dtype, attn_implementation, trust_remote_code
        )
        self._experts = find_experts(self.skeleton)
        self.hybrid = HybridPlan(
            self.skeleton,
            self._experts,
            self.device,
            gpu_experts,
            max_context,
            cpu_threads,
            max_deferred_experts_per_token,
        )
        if self._has_fp8_cache:
            fp8_cache.check_architecture(self.skeleton)

    def load(self, progress: Progress | None = None) -> PreTrainedModel:
        checkpoint = Checkpoint(self.files.fetch_weights())
        self._check_not_rounded_twice(checkpoint.dialect)  # Only its tensors may show a format.
        plan = Plan(self.skeleton, self._experts, checkpoint)
        quantized, experts = self._read_checked(checkpoint, plan)
        model = load_host_model(
            self.skeleton, checkpoint, plan, self.files.host_folder, self.device
        )
        if self._has_fp8_cache:
            fp8_cache.install(model, fp8_cache.read_scales(self.skeleton, checkpoint, plan.names))

        routers.install(model, self.device)

        layers: list[Layer | ExpertLayer] = [*plan.layers.values(), *plan.expert_layers]
        done, total = 0, sum(layer.size for layer in layers)
        reports = {}
        # The largest go first, so that their files' pages come and go while little else is there.
        order = sorted(layers, key=lambda layer: -layer.size)
        if self.hybrid.needs_budget:  # Experts get what the others leave.
            order.sort(key=lambda layer: isinstance(layer, ExpertLayer))
        for layer in order:
            if progress:
                progress(done, total)
            if isinstance(layer, Layer):
                weight = quantized.pop(layer.path, None)
                report = self._replace_linear(model, checkpoint, layer, weight)
            else:
                if self.hybrid.needs_budget:
                    self._fit_experts(model, checkpoint, plan, experts)
                report = self._replace_experts(model, checkpoint, layer, experts.pop(layer.path))
            reports[layer.path] = report
            _log.info("%s: %s (%s)", layer.path, *report)
            checkpoint.native.release_pages()
            done += layer.size
        if progress:
            progress(done, total)

        model.sprat_layers = {layer.path: reports[layer.path] for layer in layers}  # type: ignore[assignment]
        model.to(self.device)
        self.hybrid.link(model)
        return model

    def _check_not_rounded_twice(self, dialect: str) -> None:
        if self._scheme is not None and dialect != "none":
            raise Error(
                f"{self.files.name} is already quantized ({dialect}), and weights are never "
                "rounded twice; load it without quantize"
            )

    def _read_checked(
        self, checkpoint: Checkpoint, plan: Plan
    ) -> tuple[dict[str, Weight], dict[str, StoredExperts]]:
        """Finds bad shapes and scales before any code is read.

        Returns the quantized linear layers' weights and the experts, by their layers' paths.
        """

        def released(found: _Read) -> _Read:
            checkpoint.native.release_pages()
            return found

        layers = [layer for layer in plan.layers.values() if layer.quantized is not None]
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS)) as pool:
            weights = [
                *pool.map(lambda one: released(checkpoint.weight(str(one.quantized))), layers)
            ]
            stacks = [
                *pool.map(lambda one: released(checkpoint.experts(one.prefix)), plan.expert_layers)
            ]

        codes, weight_at, experts_at = {self._code}, {}, {}
        for layer, weight in zip(layers, weights, strict=True):
            if weight.shape != layer.shape:
                raise Error(
                    f"{layer.quantized}: found the shape {list(weight.shape)}, "
                    f"needed {list(layer.shape)}"
                )
            codes.add(weight.native.code)
            weight_at[layer.path] = weight
        for experts, stored in zip(plan.expert_layers, stacks, strict=True):
            check_experts(experts, stored, plan.names)
            codes.update(weight.native.code for weight in stored["up"] + stored["down"])
            experts_at[experts.path] = stored
        if codes & {"e2m1", "e4m3"} and devices.kernel_path(self.device) == "portable":
            _log.warning(
                "%s takes sprat's portable kernels, which multiply FP4 and FP8 weights "
                "with 16-bit activations (weight-only)",
                self.device,
            )
        return weight_at, experts_at

    def _replace_linear(
        self, model: PreTrainedModel, checkpoint: Checkpoint, layer: Layer, quantized: Weight | None
    ) -> LayerReport:
        module = model.get_submodule(layer.path)
        matrix = module.get_parameter("weight")
        reason, scheme = "as stored", None
        if self._scheme is not None:
            kept = self._reason_to_keep(layer)
            reason, scheme = kept or "quantized at load", None if kept else self._scheme

        weight = weight_of(layer, matrix, checkpoint, scheme) if quantized is None else quantized
        bias = dict(module.named_parameters()).get("bias")
        packed = Linear(weight, bias, self.device, self._activations).to(matrix.dtype)
        model.set_submodule(layer.path, packed.eval())
        model.all_tied_weights_keys.pop(f"{layer.path}.weight", None)
        return LayerReport(weight.scheme, reason)

    def _reason_to_keep(self, layer: Layer) -> str | None:
        if self.skeleton.get_submodule(layer.path) is self.skeleton.get_output_embeddings():
            return "output head"
        hidden = getattr(self.skeleton.config.get_text_config(), "hidden_size", None)
        return reason_to_keep(layer.path, layer.shape, hidden)

    def _fit_experts(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        plan: Plan,
        experts: dict[str, StoredExperts],
    ) -> None:
        sizes = [
            size_of(layer, experts[layer.path], _dtype_of(model, layer), checkpoint, self._scheme)
            for layer in plan.expert_layers
        ]
        self.hybrid.fit(model, sizes, self._has_fp8_cache)

    def _replace_experts(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        layer: ExpertLayer,
        stored: StoredExperts,
    ) -> LayerReport:
        dtype = _dtype_of(model, layer)
        experts = experts_of(layer, stored, dtype, checkpoint, self._scheme)
        placed = self.hybrid.options_for(layer.path)
        packed = Moe(**experts, device=self.device, activations=self._activations, **placed).to(
            dtype
        )
        model.set_submodule(layer.path, packed.eval())
        reason = "as stored" if self._scheme is None else "quantized at load"
        return LayerReport("+".join(packed.schemes), reason)


def _dtype_of(model: PreTrainedModel, layer: ExpertLayer) -> torch.dtype:
    return model.get_parameter(f"{layer.path}.down_proj").dtype


def load(
    model: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    device: devices.DeviceLike = "cpu",
    activations: str = "auto",
    gpu_experts: ModelGpuExperts | None = None,
    max_context: int | None = None,
    cpu_threads: int | None = None,
    max_deferred_experts_per_token: int | None = None,
    kv_cache: str | None = None,
    dtype: torch.dtype | str | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> PreTrainedModel:
    """A transformers model, from a folder or a hub id, with sprat's linear layers and experts.

    `quantize` names a scheme for an unquantized model. `dtype` is that of the activations, and
    defaults to the config's. With `kv_cache="fp8"`, keys and values are cached as E4M3.
    `model.sprat_layers` maps each layer to a `LayerReport`.

    On a GPU, `gpu_experts` says which experts of each layer go there, as in `Moe`, and the rest run
    on `cpu_threads` threads. "auto", which a model too large for the GPU gets unasked, fits as many
    as leave room for `max_context` tokens. Deferring experts is faster, and changes the output.
    """
    return Loader(
        model,
        quantize=quantize,
        device=device,
        activations=activations,
        gpu_experts=gpu_experts,
        max_context=max_context,
        cpu_threads=cpu_threads,
        max_deferred_experts_per_token=max_deferred_experts_per_token,
        kv_cache=kv_cache,
        dtype=dtype,
        attn_implementation=attn_implementation,
        revision=revision,
        trust_remote_code=trust_remote_code,
    ).load(progress)

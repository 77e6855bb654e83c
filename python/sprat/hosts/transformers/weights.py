"""Gets each planned layer's weight, with as little in memory as it can."""

from collections.abc import Callable

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.checkpoint import Checkpoint
from sprat.experts import StoredExperts
from sprat.hosts.transformers.expert_plan import ExpertLayer
from sprat.hosts.transformers.plan import Layer
from sprat.placement import LayerSize
from sprat.tensors import copy_of, dtype_of, native_matrix, temporary
from sprat.weight import Weight


def weight_of(
    layer: Layer, loaded: torch.Tensor, checkpoint: Checkpoint, scheme: str | None
) -> Weight:
    """Of a layer stored plain. `loaded` is what transformers put in it, most often a stand-in."""

    def from_model() -> _core.Weight:
        matrix = loaded.T if layer.is_transposed else loaded
        return _as_weight(native_matrix(matrix, layer.path), scheme)

    if (name := layer.plain) is None:
        return Weight(from_model())
    # Rounding to a scheme starts from the stored values, whatever the model's type.
    widest = loaded.dtype if scheme is None else torch.float32

    def from_file() -> _core.Weight:
        return _as_weight(_stored_matrix(checkpoint, name, layer.is_transposed, widest), scheme)

    if layer.is_loaded and loaded.dtype == dtype_of(checkpoint.native.tensor(name)):
        return Weight(from_model(), from_file)
    return Weight.read(from_file)


def _converter(
    dtype: torch.dtype, checkpoint: Checkpoint, scheme: str | None
) -> Callable[[Weight], Weight]:
    """Rounds an expert's matrix to `scheme`, or else narrows it to the model's type."""

    def converted(stored: _core.Weight) -> _core.Weight:
        if scheme is not None:
            weight = _core.quantize_plain(stored, scheme)
        else:
            values = temporary((stored.rows, stored.columns), torch.float32)
            stored.dequantize(to_dlpack(values))
            narrowed = temporary(values.shape, dtype).copy_(values)
            weight = _core.Weight.plain(native_matrix(narrowed, stored.name))
        checkpoint.native.release_pages()
        return weight

    def convert(weight: Weight) -> Weight:
        if scheme is None and (weight.scheme != "fp32" or dtype == torch.float32):
            return weight
        name = weight.name
        return Weight(converted(weight.native), lambda: converted(checkpoint.native.weight(name)))

    return convert


def size_of(
    layer: ExpertLayer,
    experts: StoredExperts,
    dtype: torch.dtype,
    checkpoint: Checkpoint,
    scheme: str | None,
) -> LayerSize:
    """Of what `experts_of` would give."""
    size = LayerSize.of(experts)._replace(activation=layer.host.activation)
    return size.converted(_converter(dtype, checkpoint, scheme))


def experts_of(
    layer: ExpertLayer,
    experts: StoredExperts,
    dtype: torch.dtype,
    checkpoint: Checkpoint,
    scheme: str | None,
) -> StoredExperts:
    """Changes the stored `experts` into what the layer packs."""
    convert = _converter(dtype, checkpoint, scheme)
    for weights in (experts["gate"] or [], experts["up"], experts["down"]):
        weights[:] = map(convert, weights)
    # The host's module has the last word on what is computed.
    experts["activation"], experts["weight_on_input"] = layer.host.activation, False
    if not layer.host.has_bias:
        experts["gate_bias"] = experts["up_bias"] = experts["down_bias"] = [None] * layer.host.count
    return experts


def _as_weight(matrix: _core.Tensor, scheme: str | None) -> _core.Weight:
    return _core.Weight.plain(matrix) if scheme is None else _core.quantize(matrix, scheme)


def _stored_matrix(
    checkpoint: Checkpoint, name: str, is_transposed: bool, widest: torch.dtype
) -> _core.Tensor:
    """Straight from its file, unless it must be transposed or narrowed."""
    stored = checkpoint.native.tensor(name)
    dtype = widest if dtype_of(stored).itemsize > widest.itemsize else dtype_of(stored)
    if not is_transposed and dtype == dtype_of(stored):
        return stored
    matrix = copy_of(stored, temporary)
    checkpoint.native.release_pages()
    matrix = matrix.T if is_transposed else matrix
    return native_matrix(temporary(matrix.shape, dtype).copy_(matrix), name)

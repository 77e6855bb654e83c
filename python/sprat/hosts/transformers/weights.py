"""Gets each planned layer's weight, with as little in memory as it can."""

import torch

from sprat import _core
from sprat.checkpoint import Checkpoint
from sprat.hosts.transformers.plan import Layer
from sprat.tensors import copy_of, dtype_of, native_matrix, temporary
from sprat.weight import Weight


def weight_of(
    layer: Layer, loaded: torch.Tensor, checkpoint: Checkpoint, scheme: str | None
) -> Weight:
    """`loaded` is what transformers put in the layer, which is most often a stand-in."""
    if layer.quantized is not None:
        return checkpoint.weight(layer.quantized)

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

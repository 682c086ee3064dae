"""What a model may ask of a backend.

A backend owns the layout of weights and of the KV cache. Activations are its own `Tensor` type, one
row a token, which supports DLPack. Operations write into tensors that the caller made beforehand,
so that a forward pass can be recorded once and replayed. A tensor may have more rows than the
batch that comes with it. The spare rows hold rubbish, which never reaches another row or a cache.

Every backend has the operations of a plain transformer. The rest are grouped into `Feature`s.
"""

from engine_core.backends.interface.backend import Backend, Feature, Forward
from engine_core.backends.interface.caches import (
    Attention,
    Decay,
    HeadNorm,
    IndexedCache,
    IndexedShape,
    KvCache,
    NgramCache,
    NgramHashing,
    Rotation,
    StateCache,
    StateShape,
)
from engine_core.backends.interface.encodings import Encoding, Format, Part, parts_of
from engine_core.backends.interface.matrices import (
    Clamp,
    Experts,
    ExpertsShape,
    HeadMatrices,
    LowRank,
    Matrix,
    MatrixShape,
    Routing,
    WeightMemory,
    WeightRegion,
    Writable,
)
from engine_core.backends.interface.quantized import QuantizedRows, widened
from engine_core.backends.interface.tensors import (
    DTYPES,
    Activation,
    Held,
    HostArray,
    Operand,
    Sliceable,
    Tensor,
)

__all__ = [
    "DTYPES",
    "Activation",
    "Attention",
    "Backend",
    "Clamp",
    "Decay",
    "Encoding",
    "Experts",
    "ExpertsShape",
    "Feature",
    "Format",
    "Forward",
    "HeadMatrices",
    "HeadNorm",
    "Held",
    "HostArray",
    "IndexedCache",
    "IndexedShape",
    "KvCache",
    "LowRank",
    "Matrix",
    "MatrixShape",
    "NgramCache",
    "NgramHashing",
    "Operand",
    "Part",
    "QuantizedRows",
    "Rotation",
    "Routing",
    "Sliceable",
    "StateCache",
    "StateShape",
    "Tensor",
    "WeightMemory",
    "WeightRegion",
    "Writable",
    "parts_of",
    "widened",
]

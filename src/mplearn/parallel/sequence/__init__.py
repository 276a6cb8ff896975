"""Context parallelism: each rank has some of the tokens. Start at ulysses.py or ring.py."""

from .fused_kernels import CpuFlashKernel, CudaEfficientKernel, CudaFlashKernel
from .kernels import BlockKernel, ReadableKernel
from .per_token import PerTokenParallel
from .ring import ring_attention
from .splitting import gather_sequence, sequence_indices, split_sequence
from .ulysses import ulysses_attention

__all__ = [
    "BlockKernel",
    "CpuFlashKernel",
    "CudaEfficientKernel",
    "CudaFlashKernel",
    "PerTokenParallel",
    "ReadableKernel",
    "gather_sequence",
    "ring_attention",
    "sequence_indices",
    "split_sequence",
    "ulysses_attention",
]

"""Tensor parallelism: each weight matrix is sharded over the ranks. Start at linear.py."""

from .attention import ParallelSelfAttention
from .cross_entropy import vocab_parallel_cross_entropy
from .embedding import VocabParallelEmbedding
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import ParallelMLP
from .sequence_parallel import SequenceParallelNorm

__all__ = [
    "ColumnParallelLinear",
    "ParallelMLP",
    "ParallelSelfAttention",
    "RowParallelLinear",
    "SequenceParallelNorm",
    "VocabParallelEmbedding",
    "vocab_parallel_cross_entropy",
]

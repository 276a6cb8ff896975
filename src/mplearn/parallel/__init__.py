"""What the course teaches. Copy this folder anywhere, under any name: it needs only torch."""

from .exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "clipping": "clip_grad_norm_",
        "collectives": "all_gather all_to_all copy_to_group gather_from_group "
        "reduce_from_group reduce_scatter split_to_group",
        "dropout": "RandomStream StreamDropout",
        "recomputation": "recompute",
        "shards": "shard_sizes take_shard",
        "tensor": "ColumnParallelLinear ParallelMLP ParallelSelfAttention RowParallelLinear "
        "SequenceParallelNorm VocabParallelEmbedding vocab_parallel_cross_entropy",
        "data": "",
        "pipeline": "",
        "sequence": "",
    },
)

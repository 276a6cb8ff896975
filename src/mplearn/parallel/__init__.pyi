from .clipping import clip_grad_norm_ as clip_grad_norm_
from .collectives import all_gather as all_gather
from .collectives import all_to_all as all_to_all
from .collectives import copy_to_group as copy_to_group
from .collectives import gather_from_group as gather_from_group
from .collectives import reduce_from_group as reduce_from_group
from .collectives import reduce_scatter as reduce_scatter
from .collectives import split_to_group as split_to_group
from .dropout import RandomStream as RandomStream
from .dropout import StreamDropout as StreamDropout
from .recomputation import recompute as recompute
from .shards import shard_sizes as shard_sizes
from .shards import take_shard as take_shard
from .tensor import *  # noqa: F403

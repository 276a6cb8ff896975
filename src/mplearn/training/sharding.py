"""Apply a layout: make its process groups, and give each rank its shard of a model."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mplearn.layout import AXES, Layout
from mplearn.models import GPT, PipelinedGPT, parallelize
from mplearn.models.parts import recompute_attention
from mplearn.parallel import RandomStream
from mplearn.parallel.pipeline import build_schedule


class Groups(SimpleNamespace):
    """This rank's group along each axis, under the name of its method, such as `tensor`."""

    replicas: dist.ProcessGroup  # the ranks that have the same weights


def make_groups(layout: Layout, device: torch.device) -> Groups:
    names, shape = zip(*layout.degrees.items())
    kind = "cpu" if device.type == "meta" else device.type
    mesh = init_device_mesh(kind, shape, mesh_dim_names=names)
    groups = {axis.method: mesh.get_group(axis.name) for axis in AXES}
    replicating = [dim for dim, axis in enumerate(AXES) if axis.replicates_weights]
    return Groups(**groups, replicas=_group_along(mesh, replicating))


def _group_along(mesh: DeviceMesh, dims: list[int]) -> dist.ProcessGroup:
    """The ranks that differ from this one only in those dimensions."""
    dims = [dim for dim in dims if mesh.size(dim) > 1] or dims[:1]
    if len(dims) == 1:
        return mesh.get_group(dims[0])
    rows = mesh.mesh.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1).flatten(1).T
    return dist.new_subgroups_by_enumeration(rows.tolist())[0]


def shard_model(
    gpt: GPT, layout: Layout, groups: Groups, microbatches: int = 1, seed: int = 0
) -> PipelinedGPT:
    """Along every axis but the data's, which is `DataParallel`'s job. `seed` is that of dropout."""
    options: dict[str, Any] = {"length": gpt.config.positions}
    if layout.cp > 1:  # DataParallel sums its gradients, in one collective with the replicas'
        options |= {"context": groups.context, "context_method": layout.cp_method}
        options |= {"zigzag": layout.cp_method == "ring", "sum_gradients": False}
    own_seed = RandomStream(seed, dist.get_rank(groups.data)).next_seed()
    gpt = parallelize(
        gpt, groups.tensor, sequence_parallel=layout.sequence_parallel, seed=own_seed, **options
    )
    gpt.transformer.recompute = layout.recompute == "full"
    if layout.recompute == "selective":
        recompute_attention(gpt)
    schedule = build_schedule(layout.schedule, layout.pp, microbatches, layout.chunks)
    return PipelinedGPT(gpt, schedule, groups.pipeline)

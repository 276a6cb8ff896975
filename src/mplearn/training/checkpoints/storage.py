"""Boxes to and from files, through torch.distributed.checkpoint.

A planner tells torch which boxes this rank has. torch chooses one writer for a box that several
have, checks that the boxes fill each tensor, and on loading finds which stored boxes overlap ours.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from mplearn.training.checkpoints.boxes import Box
from mplearn.training.checkpoints.disk import Seal, cause_of, seal_of
from mplearn.training.checkpoints.index import Index, StoredBox, stored_shapes
from mplearn.training.checkpoints.manifest import Checkpoint, Unusable


def write_boxes(
    boxes: list[Box], shapes: dict[str, tuple[int, ...]], folder: Path
) -> tuple[list[tuple[str, StoredBox]], dict[str, Seal]]:
    """Every rank calls this. It returns the boxes that fell to this one, and its file's seal."""
    writer = _Writer(folder)
    dcp.save({}, storage_writer=writer, planner=_SavePlanner(boxes, shapes))
    return writer.stored, writer.seals


def read_boxes(boxes: list[Box], checkpoint: Checkpoint, index: Index) -> None:
    """Every rank calls this, to fill its own boxes."""
    dcp.load({}, storage_reader=_Reader(checkpoint, index), planner=_LoadPlanner(boxes))


def read_box(
    checkpoint: Checkpoint, box: StoredBox, offsets: Sequence[int], sizes: Sequence[int]
) -> Tensor:
    """The part of `box` that starts at `offsets` within it. Only the bytes that it spans are read."""
    dtype = checkpoint.stored_dtype
    strides = [math.prod(box.sizes[dim + 1 :]) for dim in range(len(sizes))]
    first = sum(at * stride for at, stride in zip(offsets, strides))
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    data = bytearray(span * dtype.itemsize)
    with (checkpoint.path / box.file).open("rb") as file:
        file.seek(box.start + first * dtype.itemsize)
        if file.readinto(data) != len(data):
            raise Unusable(f"{file.name} is damaged: it ends too soon")
    return torch.frombuffer(data, dtype=dtype).as_strided(sizes, strides)


def part_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes))]


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, boxes: list[Box], shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._boxes, self._shapes = _by_place(boxes), shapes

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for place, box in self._boxes.items():
            properties, whole = TensorProperties(box.values.dtype), Size(self._shapes[box.key])
            data = TensorWriteData(_chunk(box), properties, whole)
            items.append(dcp.WriteItem(place, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        values = self._boxes[write_item.index].values  # a copy has these alone, row after row
        return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)


class _Writer(dcp.FileSystemWriter):
    """torch's own files, and a record of where in them the values are."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0, overwrite=False)  # 0: no CUDA stream
        self._folder = folder
        self.stored: list[tuple[str, StoredBox]] = []
        self.seals: dict[str, Seal] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        try:
            future = super().write_data(plan, planner)
        except RuntimeError as error:  # its cause would not travel to the other ranks
            raise OSError(cause_of(error)) from None
        chunks = {item.index: item.tensor_data.chunk for item in plan.items if item.tensor_data}
        for result in future.wait():
            chunk, at = chunks[result.index], result.storage_data
            start = _start_of_values(self._folder / at.relative_path, at.offset, at.length)
            box = StoredBox(list(chunk.offsets), list(chunk.sizes), at.relative_path, start)
            self.stored.append((result.index.fqn, box))
        names = {box.file for _, box in self.stored}
        self.seals = {name: seal_of(self._folder / name) for name in names}
        return future


def _start_of_values(path: Path, offset: int, length: int) -> int:
    """torch.save makes each box a zip archive, with the values uncompressed in its member data/0."""
    with path.open("rb") as file:
        file.seek(offset)
        archive = file.read(length)
    members = zipfile.ZipFile(io.BytesIO(archive)).infolist()
    (header,) = (member.header_offset for member in members if member.filename.endswith("/data/0"))
    name, extra = struct.unpack_from("<HH", archive, header + 26)  # lengths of what follows it
    return offset + header + 30 + name + extra


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, boxes: list[Box]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._boxes = _by_place(boxes)

    def create_local_plan(self) -> dcp.LoadPlan:
        metadata: Any = self.metadata
        items = []
        for box in self._boxes.values():
            stored = metadata.state_dict_metadata[box.key]
            items += create_read_items_for_chunk_list(box.key, stored, [_chunk(box)])
        return dcp.LoadPlan(items)

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        values = self._boxes[read_item.dest_index].values
        return part_of(values, read_item.dest_offsets, read_item.lengths)


class _Reader(dcp.FileSystemReader):
    """Reads by index.json, in place of both methods in which torch's own reader unpickles."""

    def __init__(self, checkpoint: Checkpoint, index: Index) -> None:
        super().__init__(checkpoint.path)
        self._checkpoint, self._index = checkpoint, index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        shapes = stored_shapes(self._checkpoint.config)
        properties = TensorProperties(self._checkpoint.stored_dtype)
        metadata = dcp.Metadata({}, storage_data={})
        for key, boxes in self._index.tensors.items():
            chunks = [dcp.ChunkStorageMetadata(Size(box.offsets), Size(box.sizes)) for box in boxes]
            tensor = dcp.TensorStorageMetadata(properties, Size(shapes[key]), chunks)
            metadata.state_dict_metadata[key] = tensor
            metadata.storage_data |= {MetadataIndex(key, box.offsets): box for box in boxes}
        return metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            box = self.storage_data[item.storage_index]
            values = read_box(self._checkpoint, box, item.storage_offsets, item.lengths)
            planner.resolve_tensor(item).copy_(values)
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _by_place(boxes: list[Box]) -> dict[MetadataIndex, Box]:
    return {MetadataIndex(box.key, box.offsets): box for box in boxes}


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(Size(box.offsets), box.values.shape)

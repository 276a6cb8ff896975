"""Boxes to and from files.

torch.distributed.checkpoint writes them: it chooses one writer for a box that several ranks have, and
checks that the boxes fill each tensor. Its reader unpickles, so we read by index.json.
"""

import io
import math
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.futures import Future

from mplearn.training.checkpoints.boxes import Box
from mplearn.training.checkpoints.disk import Seal, cause_of, seal_of
from mplearn.training.checkpoints.index import BoxOnDisk, Index
from mplearn.training.checkpoints.manifest import Checkpoint, Unusable


def write_boxes(
    boxes: list[Box], shapes: dict[str, tuple[int, ...]], folder: Path
) -> tuple[list[tuple[str, BoxOnDisk]], dict[str, Seal]]:
    """Every rank calls this. It returns the boxes that fell to this one, and its file's seal."""
    writer = _Writer(folder)
    dcp.save({}, storage_writer=writer, planner=_SavePlanner(boxes, shapes))
    return writer.stored, writer.seals


def read_into(boxes: Iterable[Box], checkpoint: Checkpoint, index: Index) -> None:
    """Resharding: fill each box from its overlaps with the stored boxes of the same tensor."""
    pairs = ((box, stored) for box in boxes for stored in index.tensors[box.key])
    for box, stored in pairs:
        sides = zip(box.offsets, box.values.shape, stored.offsets, stored.sizes)
        overlap = [range(max(a, b), min(a + m, b + n)) for a, m, b, n in sides]
        if all(overlap):
            place = tuple(slice(r.start - at, r.stop - at) for r, at in zip(overlap, box.offsets))
            box.values[place].copy_(_read(checkpoint, stored, overlap))


def _read(checkpoint: Checkpoint, box: BoxOnDisk, part: list[range]) -> Tensor:
    """Only the bytes that `part` spans are read. Its ranges are those of the whole tensor."""
    dtype = checkpoint.stored_dtype
    strides = [math.prod(box.sizes[dim + 1 :]) for dim in range(len(part))]
    first, last = (
        sum((indices[end] - at) * stride for indices, at, stride in zip(part, box.offsets, strides))
        for end in (0, -1)
    )
    data = bytearray((last + 1 - first) * dtype.itemsize)
    with (checkpoint.path / box.file).open("rb") as file:
        file.seek(box.start + first * dtype.itemsize)
        if file.readinto(data) != len(data):
            raise Unusable(f"{file.name} is damaged: it ends too soon")
    return torch.frombuffer(data, dtype=dtype).as_strided([*map(len, part)], strides)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, boxes: list[Box], shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._boxes = {MetadataIndex(box.key, box.offsets): box for box in boxes}
        self._shapes = shapes

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for place, box in self._boxes.items():
            properties, whole = TensorProperties(box.values.dtype), Size(self._shapes[box.key])
            chunk = dcp.ChunkStorageMetadata(Size(box.offsets), box.values.shape)
            data = TensorWriteData(chunk, properties, whole)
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
        self.stored: list[tuple[str, BoxOnDisk]] = []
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
            box = BoxOnDisk(list(chunk.offsets), list(chunk.sizes), at.relative_path, start)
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

"""checkpoint.json: what a checkpoint is, and the size and checksum of each of its other files."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mplearn.config import TransformerConfig
from mplearn.layout import Layout
from mplearn.training.checkpoints.disk import Seal, cause_of, seal_of

if TYPE_CHECKING:
    import torch

MANIFEST, INDEX = "checkpoint.json", "index.json"
FORMAT, VERSION = "mplearn checkpoint", 2  # format 1 had fewer keys in its config
DTYPES = ("float64", "float32", "bfloat16", "float16")

# What a JSON value of the wrong type or shape leads to.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError)


class Unusable(Exception):
    """A sentence that names a file and what is wrong with it. The caller adds the way out."""


class TooNew(Unusable):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint. It holds no tensor, so it is cheap to send to the ranks."""

    path: Path
    step: int
    config: TransformerConfig
    layout: Layout  # that it was saved under
    dtype: torch.dtype  # the model's
    notes: dict[str, Any] = field(repr=False)
    files: dict[str, Seal] = field(repr=False)

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of the master weights and AdamW's moments."""
        import torch

        return torch.promote_types(self.dtype, torch.float32)


def write_manifest(checkpoint: Checkpoint) -> None:
    content = {
        "format": FORMAT,
        "version": VERSION,
        "step": checkpoint.step,
        "config": asdict(checkpoint.config),
        "layout": asdict(checkpoint.layout),
        "dtype": str(checkpoint.dtype).removeprefix("torch."),
        "files": {name: seal._asdict() for name, seal in sorted(checkpoint.files.items())},
        "notes": json.loads(json.dumps(checkpoint.notes)),  # as a reader will see them
    }
    text = json.dumps(content | {"sha256": checksum(content)}, indent=1)
    (checkpoint.path / MANIFEST).write_text(text + "\n", encoding="ascii")


def read_manifest(path: Path) -> Checkpoint:
    file = path / MANIFEST
    if not file.is_file():
        raise Unusable(f"{file} is missing, so this is damaged or is not mplearn's checkpoint")
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise Unusable(f"{file} cannot be read ({cause_of(error)})") from None
    except MALFORMED:
        raise Unusable(f"{file} is damaged: it is not JSON") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Unusable(f"{file} is not from a checkpoint of mplearn's")
    if type(version := content.get("version")) is int and version > VERSION:
        raise TooNew(f"{file} has format {version}, and this mplearn reads up to format {VERSION}")
    if content.pop("sha256", None) != checksum(content):
        raise Unusable(f"{file} is damaged: its checksum does not match")
    try:
        return _from_json(path, content)
    except MALFORMED as error:
        raise Unusable(f"{file} is not valid ({type(error).__name__}: {error!s:.100})") from None


def verify(checkpoint: Checkpoint, name: str, *, contents: bool = True) -> None:
    """Compare one file with the manifest. Its size costs nothing to check, unlike its `contents`."""
    file, seal = checkpoint.path / name, checkpoint.files[name]
    try:
        if not file.is_file():
            raise Unusable(f"{file} is missing")
        if (size := file.stat().st_size) != seal.size:
            raise Unusable(f"{file} is damaged: it has {size:,} bytes, not {seal.size:,}")
        if contents and seal_of(file) != seal:
            raise Unusable(f"{file} is damaged: its checksum does not match")
    except OSError as error:
        raise Unusable(f"{file} cannot be read ({cause_of(error)})") from None


def checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _from_json(path: Path, content: dict[str, Any]) -> Checkpoint:
    import torch  # not above: finding no checkpoint, or claiming a folder, should not wait for it

    files = {name: Seal(**seal) for name, seal in content["files"].items()}
    if content["version"] not in range(1, VERSION + 1) or not is_count(content["step"]):
        raise ValueError("its version and step must be whole numbers")
    if not isinstance(content["notes"], dict):
        raise ValueError("its notes must be an object")
    if INDEX not in files or not all(is_count(seal.size) for seal in files.values()):
        raise ValueError(f"it must give the size of {INDEX} and of every other file")
    if not all(re.fullmatch(r"\.?\w[\w.]{0,99}", name, re.ASCII) for name in files):
        raise ValueError("it may name only files in its own folder")
    if (dtype := content["dtype"]) not in DTYPES:
        raise ValueError(f"there is no dtype {dtype!r}")
    for key, kind in ("config", TransformerConfig), ("layout", Layout):
        if unknown := content[key].keys() - {each.name for each in fields(kind)}:
            raise TooNew(f"{path / MANIFEST} has a {key} with {min(unknown)!r:.40}, which is new")
    config, layout = TransformerConfig(**content["config"]), Layout(**content["layout"])
    return Checkpoint(
        path, content["step"], config, layout, getattr(torch, dtype), content["notes"], files
    )

"""A `TransformerConfig`, spelled as the planner's flags are."""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass
from typing import Any

from mplearn.config import TransformerConfig
from mplearn.errors import UsageError

_MOST = {"layers": 1024, "heads": 2**16, "key_heads": 2**16}  # any other size: 2³⁰
SIZES = "layers", "hidden", "heads", "seq", "vocab"
OPTIONAL_SIZES = "key_heads", "head_width", "mlp_hidden"


def check_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise UsageError(f"{name} must be a whole number from 1 to {most:,}, not {value!r:.40}.")


def check_sizes(model: ModelShape | TransformerConfig) -> None:
    """Within these limits, a search ends soon."""
    for name in *SIZES, *(name for name in OPTIONAL_SIZES if getattr(model, name) is not None):
        check_count(name, getattr(model, name), _MOST.get(name, 2**30))


def _of_the_config(name: str) -> Any:
    method = getattr(TransformerConfig, name)
    if not callable(method):
        return property(lambda shape: getattr(shape.config, name))
    return functools.wraps(method)(lambda shape, *args, **kw: method(shape.config, *args, **kw))


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The fields are the config's. Unless told otherwise, only a GPT is tied and has dropout."""

    layers: int
    hidden: int
    heads: int
    seq: int
    vocab: int
    family: str = "gpt"
    key_heads: int | None = None
    head_width: int | None = None
    mlp_hidden: int | None = None
    tied: bool | None = None
    dropout: bool | None = None

    def __post_init__(self) -> None:
        check_sizes(self)
        _ = self.config  # which checks the rest

    @functools.cached_property
    def config(self) -> TransformerConfig:
        fields = asdict(self)
        for name in "tied", "dropout":
            if fields[name] is None:
                fields[name] = self.family == "gpt"
            elif not isinstance(fields[name], bool):
                raise UsageError(f"{name} must be true or false, not {fields[name]!r:.40}.")
        fields |= {"positions": fields.pop("seq"), "dropout": 0.1 * fields["dropout"]}
        return TransformerConfig(**fields)

    is_tied = _of_the_config("tied")
    is_gated = _of_the_config("is_gated")
    has_dropout = _of_the_config("has_dropout")
    positions = _of_the_config("positions")
    widths = _of_the_config("widths")
    layer_matrices = _of_the_config("layer_matrices")
    layer_parameters = _of_the_config("layer_parameters")
    table_parameters = _of_the_config("table_parameters")
    end_parameters = _of_the_config("end_parameters")
    parameters = _of_the_config("parameters")
    flops_per_token = _of_the_config("flops_per_token")

"""Carry activations and gradients between stages, during one call."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..shards import Group
from .forms import Form, header_for
from .ordering import Parcel, Transfer


class Mail:
    """A step puts its result here, and another takes it. If they share a rank, that is all."""

    def __init__(
        self, group: Group, device: torch.device, known: dict[tuple[int, int], Form]
    ) -> None:
        self.forms = known  # by boundary and microbatch. Any other needs a header
        self._group, self._rank, self._device = group, dist.get_rank(group), device
        self._parcels: dict[Parcel, Tensor | None] = {}  # None: there is no gradient
        self._arriving: dict[Parcel, Any] = {}
        self._leaving: list[tuple[Any, Tensor]] = []

    def put(self, parcel: Parcel, tensor: Tensor | None) -> None:
        self._parcels[parcel] = tensor

    def take(self, parcel: Parcel) -> Tensor | None:
        if parcel in self._arriving:
            self._arriving.pop(parcel).wait()
        return self._parcels.pop(parcel)

    def start(self, transfer: Transfer) -> None:
        if transfer.source == self._rank:
            self._send(transfer.parcel, transfer.destination)
        else:
            self._receive(transfer.parcel, transfer.source)

    def finish_sending(self) -> None:
        """Wait for the sends so far, which lets their tensors be freed."""
        while self._leaving:
            self._leaving.pop(0)[0].wait()

    def share(self, tensor: Tensor | None, source: int, key: tuple[int, int]) -> Tensor:
        """Broadcast a tensor that only `source` has."""
        form = None if tensor is None else Form.of(tensor)
        if key not in self.forms:
            header = header_for(form, self._device)
            dist.broadcast(header, group=self._group, group_src=source)
            self.forms[key] = Form.read(header)
        elif form is not None:
            _check_unchanged("The loss", form, self.forms[key])
        tensor = self.forms[key].empty(self._device) if tensor is None else tensor.contiguous()
        dist.broadcast(tensor, group=self._group, group_src=source)
        return tensor

    def _send(self, parcel: Parcel, to: int) -> None:
        tensor, key = self._parcels.pop(parcel), parcel[:2]
        if not parcel.is_gradient:
            assert tensor is not None
            if key in self.forms:
                _check_unchanged(
                    f"Stage {parcel.boundary}'s output", Form.of(tensor), self.forms[key]
                )
            else:
                self.forms[key] = Form.of(tensor)
                self._start_send(header_for(self.forms[key], self._device), to)
        elif not self.forms[key].requires_grad:
            return
        elif tensor is None:  # the stage ignored its input, which the other end cannot know
            tensor = self.forms[key].empty(self._device).zero_()
        self._start_send(tensor.detach().contiguous(), to)

    def _start_send(self, tensor: Tensor, to: int) -> None:
        self._leaving.append((dist.isend(tensor, group=self._group, group_dst=to), tensor))

    def _receive(self, parcel: Parcel, source: int) -> None:
        key = parcel[:2]
        if key not in self.forms:
            header = header_for(None, self._device)
            dist.recv(header, group=self._group, group_src=source)
            self.forms[key] = Form.read(header)
        if parcel.is_gradient and not self.forms[key].requires_grad:
            self._parcels[parcel] = None
            return
        buffer = self._parcels[parcel] = self.forms[key].empty(self._device)
        if not parcel.is_gradient and self.forms[key].requires_grad:
            buffer = buffer.requires_grad_().detach()
        self._arriving[parcel] = dist.irecv(buffer, group=self._group, group_src=source)


def _check_unchanged(what: str, form: Form, expected: Form) -> None:
    if form != expected:
        raise ValueError(
            f"{what} is {form}, but was {expected} for an earlier batch of the same shape, and other "
            "ranks expect that again. Build the Pipeline with remember_shapes=False."
        )

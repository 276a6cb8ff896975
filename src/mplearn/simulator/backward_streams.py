"""Autograd's rules for streams.

A node runs on the stream of its forward operation, after the nodes that give it gradients. The
first nodes wait for the caller's stream, and at the end that stream waits for all the others.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from mplearn.simulator.streams import Mark, Streams
from mplearn.torch_internals import graphs
from mplearn.torch_internals.graphs import Node


class BackwardStreams:
    """One run of the engine."""

    def __init__(
        self,
        streams: Streams,
        gpu: int,
        roots: Sequence[Any],
        record_stream: Callable[[Tensor, int], None],
    ) -> None:
        self._streams, self._gpu, self._record_stream = streams, gpu, record_stream
        self._caller = streams.current(gpu)
        self._roots = graphs.root_nodes(roots) if gpu in streams.thread.switches else []
        self._graph = graphs.graph_from(self._roots)
        self._stream_of = self._find_streams()
        self._node: Node | None = None
        self._gradients: defaultdict[Node, list[Mark]] = defaultdict(list)  # when each is ready
        self._leaf_stream = self._caller
        self.is_between_nodes = False  # the engine adds up gradients, and orders that by itself

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread, outer = self._streams.thread, self._streams.thread.follow_backward
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, thread, "follow_backward", outer)
            thread.follow_backward = None
            if any(stream != self._caller for stream in self._stream_of.values()):
                start = self._streams.record(self._caller)
                self._gradients.update({root: [start] for root in self._roots})
                for node in (node for node, following in self._graph.items() if following):
                    stack.enter_context(node.register_hook(functools.partial(self._leave, node)))
                thread.follow_backward = self._follow
                stack.callback(self._enter, None)
            yield

    def _find_streams(self) -> dict[Node, int]:
        """A leaf's node is made just before the first node that gives it a gradient."""
        numbers = {node: graphs.node_number(node) for node in self._graph}
        for node, following in self._graph.items():
            for leaf in (other for other in following if other and not self._graph[other]):
                numbers[leaf] = min(numbers[leaf], numbers[node])
        return {node: self._streams.current_at(self._gpu, at) for node, at in numbers.items()}

    def _follow(self) -> None:
        node = graphs.running_node()
        self._enter(node if node in self._graph else None)

    def _enter(self, node: Node | None) -> None:
        """None stands for the end, where the final callbacks run."""
        if node is self._node:
            return
        self._node, self.is_between_nodes = node, False
        stream = self._stream_of.get(node, self._caller)
        self._streams.switch(self._gpu, stream)
        for mark in self._gradients.pop(node, ()):
            self._streams.wait(stream, mark)
        if node is None:
            for other in sorted(set(self._stream_of.values())):
                self._streams.wait_stream(stream, other)
        elif not self._graph[node]:
            # DDP keeps the leaves' nodes from its start, so they may really share one stream.
            self._streams.wait_stream(stream, self._leaf_stream, takes_time=False)
            self._leaf_stream = stream

    def _leave(self, node: Node, gradients: Sequence[Tensor | None], _: object) -> None:
        self._enter(node)
        stream = self._stream_of[node]
        for gradient, following in zip(gradients, self._graph[node]):
            if following is not None and (other := self._stream_of[following]) != stream:
                self._gradients[following].append(self._streams.record(stream))
                if gradient is not None:
                    self._record_stream(gradient, other)
        self.is_between_nodes = True

"""Look at autograd's graph: its nodes, when they were made, and which one is running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mplearn.torch_internals.patching import patched

Node = Any

running_node: Callable[[], Node | None] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # for this thread


def node_number(node: Node) -> int:
    """What `next_node_number` said just before the node was made. Meaningless for a leaf's node."""
    return node._sequence_nr()


def root_nodes(roots: Sequence[Any]) -> list[Node]:
    nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    return [node for node in nodes if node is not None]


def graph_from(roots: Sequence[Node]) -> dict[Node, list[Node | None]]:
    """Each node, with the node that takes each of its gradients."""
    graph: dict[Node, list[Node | None]] = {}
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in graph:
            graph[node] = [following for following, _ in node.next_functions]
            waiting += graph[node]
    return graph


def around_every_backward(
    context: Callable[[Sequence[Any]], contextlib.AbstractContextManager[Any]],
) -> contextlib.AbstractContextManager[None]:
    """Run autograd's engine inside `context(roots)`."""
    real_engine = vars(torch.autograd)["_engine_run_backward"]

    def engine(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        with context(roots):
            return real_engine(roots, *args, **kwargs)

    return patched(torch.autograd, "_engine_run_backward", engine)

"""Messages that are no calls of `torch.distributed`: a store's keys, and multiprocessing's objects."""

import multiprocessing.managers
import multiprocessing.queues
import sys
from multiprocessing import synchronize
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from mplearn.tracing.locations import owner_of
from mplearn.tracing.watches import Witness
from mplearn.watching.files.rank_files import files_of
from mplearn.watching.files.sightings import Observed, Signalled
from mplearn.watching.taps import Look, Tap

_ANY_OBJECT = ("multiprocessing",)  # each process has its own copy of one, so they count as one


def _exchange(rank: Witness, keys: list[Any], gives: bool, takes: bool) -> Any:
    for key in keys if gives else ():
        files_of(rank).writing = None
        rank.tell(Signalled(rank.number, key))
    yield
    for key in keys if takes else ():
        rank.tell(Observed(rank.number, key))


def _store(gives: bool = False, takes: bool = False) -> Look:
    def look(rank: Witness, store: Any, key: Any = None, *args: Any, **options: Any) -> Any:
        key = options.get("keys", key)
        keys = key if isinstance(key, list | tuple) else [key]
        return _exchange(rank, [("store", each) for each in keys], gives, takes)

    return look


def _shared(gives: bool = False, takes: bool = False) -> Look:
    def look(rank: Witness, *args: Any, **options: Any) -> Any:
        # A data loader's queues lead only to its workers.
        by_program = owner_of(sys._getframe(2).f_code.co_filename) == "user"
        return _exchange(rank, [_ANY_OBJECT] * by_program, gives, takes)

    return look


def _proxy(rank: Witness, *args: Any, **options: Any) -> Any:
    return _exchange(rank, [_ANY_OBJECT], gives=True, takes=True)


def _lock_methods(rank: Witness, lock: Any) -> Any:
    """Each lock has `acquire` and `release` of its own."""
    yield
    lock.acquire = Tap(lock.acquire, _shared(takes=True))
    lock.release = Tap(lock.release, _shared(gives=True))


def _child(rank: Witness, *args: Any, **options: Any) -> Any:
    """The parents of several nodes hear of one another through the ranks that they start."""
    return _exchange(rank, [_ANY_OBJECT] * (not dist.is_initialized()), gives=True, takes=True)


def _each(owner: type, names: str, look: Look) -> list[tuple[Any, str, Look]]:
    return [(owner, name, look) for name in names.split() if hasattr(owner, name)]


_QUEUES = multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue
SIDE_CHANNELS = [
    *_each(dist.Store, "set append multi_set queue_push delete_key", _store(gives=True)),
    *_each(dist.Store, "get wait check multi_get queue_pop", _store(takes=True)),
    *_each(dist.Store, "add compare_set barrier", _store(gives=True, takes=True)),
    *(tap for queue in _QUEUES for tap in _each(queue, "put", _shared(gives=True))),
    *(tap for queue in _QUEUES for tap in _each(queue, "get", _shared(takes=True))),
    *_each(synchronize.Event, "set", _shared(gives=True)),
    *_each(synchronize.Event, "wait is_set", _shared(takes=True)),
    *_each(synchronize.Barrier, "wait", _shared(gives=True, takes=True)),
    *_each(synchronize.SemLock, "__exit__", _shared(gives=True)),
    *_each(synchronize.SemLock, "__enter__", _shared(takes=True)),
    *_each(synchronize.SemLock, "_make_methods", _lock_methods),
    *_each(Connection, "send", _shared(gives=True)),
    *_each(Connection, "recv", _shared(takes=True)),
    *_each(multiprocessing.managers.BaseProxy, "_callmethod", _proxy),
    *_each(BaseProcess, "start join", _child),
]

"""Random programs that are sound by construction, a model of their results, and faults to put in.

A program is one list of steps for the whole world. Every rank starts its part of each step in that
order, and waits for it at any later point. So the oldest unfinished step can always finish, even if
nothing is buffered and each rank's calls run strictly in the order of issue, as on NCCL.
"""

import itertools
import math
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import strategies as st

REDUCING = ("all_reduce", "reduce", "reduce_scatter", "packed_reduce_scatter")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
NO_FUTURE_ON_GLOO = ("reduce_scatter", "packed_reduce_scatter", "transfer", "batch")
IN_PLACE = ("all_reduce", "reduce", "broadcast")
FLAT_ALL_TO_ALL = ("packed_all_to_all", "uneven_all_to_all")
COLLECTIVES = (
    *REDUCING,
    *("broadcast", "gather", "scatter", "all_gather", "packed_all_gather", "all_to_all"),
    *FLAT_ALL_TO_ALL,
    "barrier",
)
KINDS = (*COLLECTIVES, *("transfer", "batch", "new_group") * 3)
SHAPES = ((3,), (2, 3), (1,), (4, 1), (2, 1, 3), (0,), ())
WIDE_DTYPES = ("float32", "float64", "int32", "int64")
DTYPES = (*WIDE_DTYPES, "bfloat16", "float16", "uint8")
# Only dtypes in which the result is exact, whatever the order of the terms.
OPS = {"SUM": DTYPES, "MAX": DTYPES, "MIN": DTYPES, "PRODUCT": WIDE_DTYPES, "AVG": WIDE_DTYPES[:2]}
BLANK, SCRIBBLE = 251, 252  # values that no rank sends


class Message(NamedTuple):
    number: int  # its place in its step
    src: int
    dst: int
    shape: tuple
    dtype: str
    tag: int


class Call(NamedTuple):
    """A step of the program, or one rank's part in it."""

    step: int
    kind: str
    group: int  # the step that creates it, or -1 for the world
    members: tuple
    shape: tuple = ()  # of one piece
    dtype: str = "float32"
    op: str | None = None
    root: int | None = None
    rows: tuple = ()  # rows[i][j] go from member i to member j in an uneven all-to-all
    messages: tuple = ()
    # The rest may differ between the ranks of a sound program.
    mode: str = "blocking"  # or "handle", "peek" (ask is_completed first), "future"
    line: int = 0
    flaw: str | None = None  # never in a sound program


class Wait(NamedTuple):
    step: int
    times: int = 1


class Script(NamedTuple):
    """What one rank does."""

    actions: tuple
    backward: range  # the places of the actions that run inside backward


class Program(NamedTuple):
    steps: tuple
    scripts: tuple


# Drawing a sound program


def _one_of(draw, choices):
    return choices[draw(st.integers(0, len(choices) - 1))]


def draw_program(draw, including=(), kinds=KINDS):
    """Steps of the kinds `including` follow one another somewhere, among the same ranks."""
    size = draw(st.integers(2, 6))
    groups = {-1: tuple(range(size))}
    connected = set()  # the groups on which every member has made a call
    steps = []

    def add(kind, group, pair):
        step = _draw_step(draw, Call(len(steps), kind, group, groups[group]), size, pair)
        if kind == "new_group":
            groups[step.step] = step.members
        elif kind != "transfer":
            if group not in connected and _takers(step) != set(step.members):
                steps.append(Call(len(steps), "barrier", group, step.members))
                step = step._replace(step=len(steps))
            connected.add(group)
        steps.append(step)

    plan = [(kind,) for kind in draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=9))]
    if including:
        plan.insert(draw(st.integers(0, len(plan))), including)
    for run in plan:
        alone_will_do = run is not including and run[0] in COLLECTIVES
        group = _one_of(draw, [g for g in reversed(groups) if alone_will_do or len(groups[g]) > 1])
        pair = _draw_pair(draw, groups[group])
        for kind in run:
            add(kind, group, pair)
    return Program(tuple(steps), tuple(_draw_script(draw, steps, rank) for rank in range(size)))


def _draw_pair(draw, members):
    return _one_of(draw, list(itertools.permutations(members, 2)) or [None])


def _draw_step(draw, step, size, pair):
    kind, count = step.kind, len(step.members)
    if kind == "new_group":
        mask = draw(st.integers(1, 2**size - 1))
        members = tuple(rank for rank in range(size) if mask >> rank & 1)
        return step._replace(group=step.step, members=members)
    if kind in ("transfer", "batch"):
        more = draw(st.integers(0, 5)) if kind == "batch" else 0
        pairs = [pair, *(_draw_pair(draw, step.members) for _ in range(more))]
        messages = (
            Message(n, *ends, _one_of(draw, SHAPES), _one_of(draw, DTYPES), draw(st.integers(0, 2)))
            for n, ends in enumerate(pairs)
        )
        return step._replace(messages=tuple(messages))
    if kind == "barrier":
        return step
    op = _one_of(draw, list(OPS)) if kind in REDUCING else None
    if kind == "uneven_all_to_all":
        rng = random.Random(draw(st.integers(0, 999)))
        rows = tuple(tuple(rng.randrange(3) for _ in range(count)) for _ in range(count))
        step = step._replace(rows=rows)
    return step._replace(
        # Packed pieces are joined along dimension 0, which a scalar lacks.
        shape=_one_of(draw, SHAPES[:-1] if kind.startswith("packed") else SHAPES),
        dtype=_one_of(draw, OPS[op] if op else DTYPES),
        op=op,
        root=_one_of(draw, step.members) if kind in ROOTED else None,
    )


def _takers(step):
    return {end for m in step.messages for end in (m.src, m.dst)} or set(step.members)


def _modes(kind):
    if kind == "new_group":
        return ("blocking",)
    if kind == "batch":
        return ("handle",)
    if kind in NO_FUTURE_ON_GLOO:
        return ("handle", "blocking")
    return ("handle", "blocking", "future", "peek")


def _draw_script(draw, steps, rank):
    rng = random.Random(draw(st.integers(0, 2**16)))  # one draw a rank keeps generation quick
    actions = []
    for step in steps:
        if step.kind == "new_group" or rank in _takers(step):
            messages = [m for m in step.messages if rank in (m.src, m.dst)]
            # In a batch only the order of the messages from one rank to another matters.
            if direction := rng.choice((0, 1, -1)):
                messages.sort(key=lambda m: direction * (m.src * 10 + m.dst))
            mode, line = rng.choice(_modes(step.kind)), rng.randrange(2)
            actions.append(step._replace(messages=tuple(messages), mode=mode, line=line))
    for call in [call for call in actions if call.mode != "blocking"]:
        actions.insert(rng.randint(actions.index(call) + 1, len(actions)), Wait(call.step))
    ends = sorted(rng.randint(0, len(actions)) for _ in range(2))
    return Script(tuple(actions), range(*ends) if rng.random() < 0.6 else range(0))


# The model: plain lists, with no ranks, order or torch


def _values(call, giver, piece, count):
    rng = random.Random(f"{call.step} {giver} {piece}")
    scale = len(call.members) if call.op == "AVG" else 1
    return [scale * rng.randint(1, 7 if call.op == "PRODUCT" else 40) for _ in range(count)]


def _piece(call, giver, taker=None):
    """What `giver` puts in: for `taker`, where each member gets a piece of its own."""
    count = math.prod(call.shape)
    if call.rows:
        count *= call.rows[call.members.index(giver)][call.members.index(taker)]
    return _values(call, giver, taker, count)


def _payload(call, message):
    return _values(call, message.src, message.number, math.prod(message.shape))


def _expected(step, rank):
    kind = step.kind.removeprefix("packed_").removeprefix("uneven_")
    if step.messages:
        return [value for m in step.messages if m.dst == rank for value in _payload(step, m)]
    if kind == "barrier" or (kind in ("reduce", "gather") and rank != step.root):
        return []
    taker = rank if kind in ("scatter", "reduce_scatter", "all_to_all") else None
    givers = [step.root] if kind in ("broadcast", "scatter") else step.members
    pieces = [_piece(step, giver, taker) for giver in givers]
    if not step.op:
        return [value for piece in pieces for value in piece]
    combine = {"SUM": sum, "MAX": max, "MIN": min, "PRODUCT": math.prod}
    combine["AVG"] = lambda terms: sum(terms) / len(terms)
    return [combine[step.op](terms) for terms in zip(*pieces)]


def expected_results(program):
    steps = [step for step in program.steps if step.kind != "new_group"]
    return [
        {step.step: _expected(step, rank) for step in steps if rank in _takers(step)}
        for rank in range(len(program.scripts))
    ]


def expected_events(program):
    """Each rank's (kind, group, phase, blocking) for every call."""
    events = [[] for _ in program.scripts]
    for rank, place, call in _calls(program):
        kinds = ["send" if m.src == rank else "recv" for m in call.messages]
        phase = "backward" if place in program.scripts[rank].backward else "forward"
        for kind in kinds or [call.kind.removeprefix("packed_").removeprefix("uneven_")]:
            events[rank].append((kind, call.members, phase, call.mode == "blocking"))
    return events


# Running a program


def execute(scripts):
    """On a rank: do what its script says, and return what each step gave it."""
    rank = _Rank(dist.get_rank())
    actions, backward = scripts[rank.number]
    rank.perform(actions[: backward.start])
    if backward:
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: rank.perform(actions[backward.start : backward.stop]))
        x.sum().backward()
    rank.perform(actions[backward.stop :])
    return rank.results


_LINES = (
    lambda function, *args, **options: function(*args, **options),
    lambda function, *args, **options: function(*args, **options),
)


class _Rank:
    def __init__(self, number):
        self.number = number
        self.groups = {-1: None}
        self.started = {}
        self.results = {}

    def perform(self, actions):
        for action in actions:
            if isinstance(action, Wait):
                self._wait(action)
            elif action.kind == "new_group":
                self.groups[action.group] = _LINES[action.line](dist.new_group, action.members)
            else:
                self._start(action)

    def _start(self, call):
        start = self._start_transfers if call.messages else self._start_collective
        handles, inputs, outputs, received = start(call)
        if call.flaw == "write to inputs":
            inputs[0].fill_(SCRIBBLE)
        elif call.flaw == "write to outputs":
            outputs[0].fill_(SCRIBBLE)
        if call.mode == "future":
            handles = [handle.get_future() for handle in handles]
        self.started[call.step] = call, handles, inputs + outputs, received
        if call.mode == "blocking":
            self._wait(Wait(call.step, times=0))

    def _wait(self, wait):
        call, handles, buffers, received = self.started.pop(wait.step)
        for handle in handles * wait.times:
            if call.mode == "peek":
                handle.is_completed()
            handle.wait()
        self.results[call.step] = [value for t in received for value in t.flatten().tolist()]
        for buffer in buffers:  # they are the rank's again, even if its partners still wait
            buffer.fill_(SCRIBBLE)

    def _start_transfers(self, call):
        invoke, group = _LINES[call.line], self.groups[call.group]
        sent, received, transfers = [], {}, []
        for message in call.messages:
            if message.src == self.number:
                buffer = _tensor(call, "inputs", message, message.shape, _payload(call, message))
                sent.append(buffer)
                function, peer = dist.send if call.mode == "blocking" else dist.isend, message.dst
            else:
                buffer = received[message.number] = _tensor(call, "outputs", message, message.shape)
                function = dist.recv if call.mode == "blocking" else dist.irecv
                peer = None if call.flaw == "any source" else message.src
            transfers.append((function, buffer, peer, group, message.tag))
        if call.kind == "batch" and call.flaw != "unbatched":
            handles = invoke(dist.batch_isend_irecv, [dist.P2POp(*t) for t in transfers])
        else:
            handles = [invoke(*transfer) for transfer in transfers]
        outputs = [received[number] for number in sorted(received)]
        return handles, sent, outputs, outputs

    def _start_collective(self, call):
        kind, members, me = call.kind, call.members, self.number
        options = {"group": self.groups[call.group], "async_op": call.mode != "blocking"}
        if call.op:
            options["op"] = getattr(dist.ReduceOp, call.op)
        if call.root is not None:
            options["dst" if kind in ("reduce", "gather") else "src"] = call.root

        def given(shape, *takers):
            values = [value for taker in takers for value in _piece(call, me, taker)]
            return [_tensor(call, "inputs", call, shape, values)]

        def blanks(shape, count=1):
            return [_tensor(call, "outputs", call, shape) for _ in range(count)]

        def pieces():
            return [given(call.shape, taker)[0] for taker in members]

        shape, count = call.shape, len(members)
        packed = (count * shape[0], *shape[1:]) if shape else None
        function = getattr(dist, kind, None)
        match kind:
            case "barrier":
                ins, outs, args = [], [], ()
            case "all_reduce" | "reduce" | "broadcast":
                ins = outs = args = given(shape, None)
            case "all_gather":
                ins, outs = given(shape, None), blanks(shape, count)
                args = outs, ins[0]
            case "gather":
                ins, outs = given(shape, None), blanks(shape, count if me == call.root else 0)
                args = ins[0], outs or None
            case "scatter" | "reduce_scatter":
                ins, outs = pieces() if call.root in (None, me) else [], blanks(shape)
                args = outs[0], ins or None
            case "all_to_all":
                ins, outs = pieces(), blanks(shape, count)
                args = outs, ins
            case "packed_all_gather":
                function = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
                ins, outs = given(shape, None), blanks(packed)
                args = *outs, *ins
            case "packed_reduce_scatter":
                function = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
                ins, outs = given(packed, *members), blanks(shape)
                args = *outs, *ins
            case "packed_all_to_all":
                function = dist.all_to_all_single
                ins, outs = given(packed, *members), blanks(packed)
                args = *outs, *ins
            case "uneven_all_to_all":
                function = dist.all_to_all_single
                gives = list(call.rows[members.index(me)])
                takes = [row[members.index(me)] for row in call.rows]
                ins, outs = given((sum(gives), *shape), *members), blanks((sum(takes), *shape))
                args = *outs, *ins, takes, gives
        handle = _LINES[call.line](function, *args, **options)
        return [handle], ins, outs, [] if kind == "reduce" and me != call.root else outs


def _tensor(call, side, described, shape, values=None):
    values = [BLANK] * math.prod(shape) if values is None else values
    tensor = torch.tensor(values, dtype=getattr(torch, described.dtype)).view(shape)
    if call.flaw == f"strided {side}":
        return torch.stack([tensor, tensor], dim=-1)[..., 0]
    return tensor


# Faults. Each function yields (rank, program) for every way to put its fault into a program.


def _calls(program, creations=False):
    for rank, script in enumerate(program.scripts):
        for place, action in enumerate(script.actions):
            if isinstance(action, Call) and (action.kind == "new_group") == creations:
                yield rank, place, action


def _shared_calls(program):
    """A rank that is alone in its group has nobody to disagree with."""
    return (site for site in _calls(program) if len(site[2].members) > 1)


def _edited(program, rank, edits):
    """Put the actions `edits[place]` where the rank has the action at `place`."""
    actions, backward = program.scripts[rank]
    runs = [edits.get(place, [action]) for place, action in enumerate(actions)]
    start, stop = (sum(map(len, runs[:end])) for end in (backward.start, backward.stop))
    script = Script(tuple(itertools.chain(*runs)), range(start, stop))
    scripts = (*program.scripts[:rank], script, *program.scripts[rank + 1 :])
    return rank, program._replace(scripts=scripts)


def _changed(program, rank, place, **fields):
    return _edited(
        program, rank, {place: [program.scripts[rank].actions[place]._replace(**fields)]}
    )


def _places(program, rank, steps):
    return [p for p, action in enumerate(program.scripts[rank].actions) if action.step in steps]


def _with_message(call, index, **fields):
    messages = list(call.messages)
    messages[index] = messages[index]._replace(**fields)
    return call._replace(messages=tuple(messages))


def _moves_data(call, rank):
    """Whether a byte of this collective passes between the rank and another."""
    if call.kind == "barrier" or 0 in call.shape:
        return False
    me = call.members.index(rank)
    others = [other for other in range(len(call.members)) if other != me]
    return not call.rows or any(call.rows[me][other] + call.rows[other][me] for other in others)


def _buffer_changes(program, changes):
    """`changes(call, described)` yields new fields for a collective, or for one of its messages."""
    for rank, place, call in _shared_calls(program):
        for index, message in enumerate(call.messages):
            for fields in changes(call, message) if 0 not in message.shape else ():
                yield _edited(program, rank, {place: [_with_message(call, index, **fields)]})
        if not call.messages and _moves_data(call, rank):
            for fields in changes(call, call):
                yield _changed(program, rank, place, **fields)


def skip_a_call(program):
    # Whatever pairs up wrongly afterwards, one call is left over, and its rank waits for it.
    for rank, place, call in _shared_calls(program):
        yield _edited(program, rank, {p: [] for p in _places(program, rank, [call.step])})
        if len(call.messages) > 1:
            yield _changed(program, rank, place, messages=call.messages[1:])


def add_a_call(program):
    for rank, place, call in _shared_calls(program):
        extra = [call._replace(step=-2), *([] if call.mode == "blocking" else [Wait(-2)])]
        for later, action in list(enumerate(program.scripts[rank].actions))[place:]:
            yield _edited(program, rank, {later: [action, *extra]})


def change_a_size(program):
    return _buffer_changes(program, lambda _, it: [{"shape": (math.prod(it.shape) + 1,)}])


def change_a_shape_but_not_the_size(program):
    # Dimensions of size 1 move no element, and all_to_all_single promises only flat pieces.
    def changes(call, it):
        if call.kind not in FLAT_ALL_TO_ALL and len(set(it.shape) - {1}) > 1:
            yield {"shape": it.shape[::-1]}

    return _buffer_changes(program, changes)


def change_a_dtype(program):
    return _buffer_changes(program, lambda _, it: ({"dtype": d} for d in DTYPES if d != it.dtype))


def change_an_op(program):
    def changes(call, _):
        return ({"op": op} for op in ("SUM", "MAX", "MIN") if call.op not in (None, op))

    return _buffer_changes(program, changes)


def change_a_root(program):
    def changes(call, _):
        return ({"root": root} for root in call.members if call.root not in (None, root))

    return _buffer_changes(program, changes)


def change_a_peer(program):
    for rank, place, call in _calls(program):
        for index, message in enumerate(call.messages):
            end = "dst" if message.src == rank else "src"
            for peer in sorted(set(call.members) - {message.src, message.dst}):
                yield _edited(program, rank, {place: [_with_message(call, index, **{end: peer})]})


def change_a_tag(program):
    for rank, place, call in _calls(program):
        for index, message in enumerate(call.messages):
            changed = _with_message(call, index, tag=message.tag + 1)
            yield _edited(program, rank, {place: [changed]})


def forget_the_group(program):
    world = tuple(range(len(program.scripts)))
    for rank, place, call in _calls(program):
        if call.group != -1 and not call.rows:  # split sizes would be refused for their number
            yield _changed(program, rank, place, group=-1, members=world)


def _swaps(program):
    """Each call with the rank's next one, and the program in which that starts first."""
    for rank, script in enumerate(program.scripts):
        calls = [(p, action) for p, action in enumerate(script.actions) if isinstance(action, Call)]
        for (here, first), (there, second) in itertools.pairwise(calls):
            if "new_group" not in (first.kind, second.kind):
                yield rank, first, second, {here: [second, first], there: []}


def _channels(call):
    """The queues in which calls are paired by their order."""
    return {(call.group, m.src, m.dst) for m in call.messages} or {call.group}


def swap_collectives_of_one_group(program):
    # Two calls that look alike just trade their data. No backend, and no trace, shows that.
    def looks(call):
        kind = call.kind.removeprefix("packed_").removeprefix("uneven_")
        return kind, call.dtype, call.op, call.root

    for rank, first, second, edits in _swaps(program):
        collectives = not first.messages and not second.messages and len(first.members) > 1
        if collectives and first.group == second.group and looks(first) != looks(second):
            yield _edited(program, rank, edits)


def swap_calls_of_two_channels(program):
    # A cycle is certain only if another rank needs this one in both. Otherwise the new order may
    # be as sound as the old.
    for rank, first, second, edits in _swaps(program):
        if _takers(first) & _takers(second) != {rank} and not _channels(first) & _channels(second):
            yield _edited(program, rank, edits)


def swap_tags(program):
    # Only between two messages of one channel: across channels, that is two changed tags.
    for rank, script in enumerate(program.scripts):
        sites = [
            ((call.group, message.src, message.dst), message.tag, place, index)
            for owner, place, call in _calls(program)
            for index, message in enumerate(call.messages)
            if owner == rank
        ]
        for one, other in itertools.combinations(sites, 2):
            if one[0] == other[0] and one[1] != other[1]:
                edits = {}
                for (_, _, place, index), tag in ((one, other[1]), (other, one[1])):
                    (call,) = edits.get(place, [script.actions[place]])
                    edits[place] = [_with_message(call, index, tag=tag)]
                yield _edited(program, rank, edits)


def _waits(program, modes):
    for rank, _, call in _calls(program):
        if call.mode in modes:
            yield rank, _places(program, rank, [call.step])[1], call


def drop_a_wait(program):
    for rank, place, _ in _waits(program, ("handle", "peek")):
        yield _edited(program, rank, {place: []})


def drop_the_wait_of_a_future(program):
    # A future taken in backward may be a DDP hook's, for which torch waits in C++.
    hooked = {
        rank
        for rank, place, call in _calls(program)
        if call.mode == "future" and place in program.scripts[rank].backward
    }
    for rank, place, _ in _waits(program, ("future",)):
        if rank not in hooked:
            yield _edited(program, rank, {place: []})


def take_a_future_that_gloo_lacks(program):
    for rank, place, call in _calls(program):
        if call.mode == "handle" and call.kind in NO_FUTURE_ON_GLOO:
            yield _changed(program, rank, place, mode="future")


def wait_twice(program):
    for rank, place, call in _waits(program, ("handle",)):
        if call.messages:  # a second wait for a collective returns at once, on every backend
            yield _changed(program, rank, place, times=2)


def _first_buffer_size(call, rank, side):
    """The elements in the call's first input or output, or 0 if it has none."""
    if call.messages:
        mine = [m for m in call.messages if (m.src == rank) == (side == "inputs")]
        return math.prod(min(mine).shape) if mine and mine[0] == min(mine) else 0
    root_only = ("scatter", "inputs"), ("gather", "outputs")
    if call.kind == "barrier" or ((call.kind, side) in root_only and rank != call.root):
        return 0
    if call.kind in IN_PLACE and side == "outputs":  # its one buffer counts as the input
        return 0
    rows, me = 1, call.members.index(rank)
    if call.rows:
        rows = sum(call.rows[me] if side == "inputs" else [row[me] for row in call.rows])
    return rows * math.prod(call.shape)


def _writes(program, side):
    for rank, place, call in _shared_calls(program):
        if call.mode != "blocking" and _first_buffer_size(call, rank, side):
            yield _changed(program, rank, place, flaw=f"write to {side}")


def write_to_an_input_in_flight(program):
    return _writes(program, "inputs")


def write_to_an_output_in_flight(program):
    return _writes(program, "outputs")


def make_a_buffer_strided(program):
    # One element is contiguous whatever its strides, and backends copy the pieces of these lists.
    copied = ("all_gather", "outputs"), ("reduce_scatter", "inputs")
    for (rank, place, call), side in itertools.product(_calls(program), ("inputs", "outputs")):
        if (call.kind, side) not in copied and _first_buffer_size(call, rank, side) > 1:
            yield _changed(program, rank, place, flaw=f"strided {side}")


def unbatch_one_end(program):
    for rank, place, call in _calls(program):
        if call.kind == "batch":
            yield _changed(program, rank, place, flaw="unbatched")


def receive_from_any_source(program):
    for rank, place, call in _calls(program):
        if call.kind == "transfer" and call.messages[0].dst == rank:
            yield _changed(program, rank, place, flaw="any source")


def begin_with_a_batch_among_some(program):
    world = tuple(range(len(program.scripts)))
    openers = {}
    for rank, _, call in _calls(program):
        if call.group == -1 and call.kind != "transfer":
            openers.setdefault(rank, call.kind)
    for pair in itertools.permutations(world, 2):
        # If the others begin with a batch too, every member takes part in connecting the group.
        if all(openers.get(rank) == "batch" for rank in world if rank not in pair):
            continue
        message = Message(0, *pair, (3,), "float32", 0)
        batch = Call(-2, "batch", -1, world, messages=(message,), mode="handle")
        scripts = [
            Script((batch, Wait(-2), *actions), range(backward.start + 2, backward.stop + 2))
            if rank in pair
            else Script(actions, backward)
            for rank, (actions, backward) in enumerate(program.scripts)
        ]
        yield pair[0], program._replace(scripts=tuple(scripts))


def create_a_group_on_some_ranks_only(program):
    for rank, _, call in _calls(program, creations=True):
        uses = [step.step for step in program.steps if step.group == call.group]
        yield _edited(program, rank, {place: [] for place in _places(program, rank, uses)})


def create_a_group_with_another_member(program):
    for rank, place, call in _calls(program, creations=True):
        for extra in sorted(set(range(len(program.scripts))) - set(call.members)):
            yield _changed(program, rank, place, members=tuple(sorted((*call.members, extra))))

"""Every statement that the simulator makes about a backend, each as a small program.

A program runs on every rank. It returns False if it sees a wrong value. `test_claims.py` runs each
in the simulator, on real gloo and on NCCL. NCCL's column comes from its and torch's source, and
lists several outcomes wherever one is not certain.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import mplearn
from tests.launch.programs import all_gather_single, reduce_scatter_single

PASSES, RAISES, WRONG, HANGS, ABORTS = (
    frozenset([name]) for name in ("passes", "raises", "wrong", "hangs", "aborts")
)
RAISES_ON_SOME = RAISES | {"leaves the other ranks waiting"}
FAILS = RAISES_ON_SOME | WRONG | HANGS | ABORTS
UNTESTED = frozenset()  # nothing is certain, or the program needs a GPU
LARGE = 2**24  # elements that no buffer of NCCL's can hold


class Claim(NamedTuple):
    program: Callable[[], bool | None]
    says: str | None  # the hazard's kind or the error's cause
    gloo: frozenset[str]
    nccl: frozenset[str]
    ranks: int = 2
    alone: bool = False  # it may leave the group unusable, whatever its outcome
    unbound: bool = False  # NCCL's outcome is for groups without `device_id=`
    own_gpus: bool = False  # and for ranks that do not share a GPU


def rank():
    return dist.get_rank()


def other():
    return 1 - rank()


def by_rank(*values):
    return values[rank()]


def full(shape, value=1, dtype=torch.float32):
    return torch.full(shape, value, device=mplearn.device()).to(dtype)


def x(*shape, dtype=torch.float32):
    return full(shape, 1, dtype)


def is_all(tensor, value):
    return bool((tensor == value).all())


def large():
    return x(LARGE if torch.version.cuda else 2)


def wait_all(*handles):
    for handle in handles:
        handle.wait()


def transfer(tensor, **options):
    dist.recv(tensor, 0, **options) if rank() else dist.send(tensor, 1, **options)
    return tensor


def batch(*calls, group=None):
    return dist.batch_isend_irecv([dist.P2POp(*call, group) for call in calls])


# Buffers that are not contiguous.


def arranged(tensor, how):
    """The same values: Contiguous, Transposed, a Slice with gaps, or channels Last."""
    if how == "T":
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)
    if how == "S":
        return torch.stack([tensor, -tensor], dim=-1)[..., 0]
    return tensor.contiguous(memory_format=torch.channels_last) if how == "L" else tensor


def outputs_of(call, inputs, outputs):
    def given(shards=1, offset=0):
        values = torch.arange(24.0 * shards, device=mplearn.device()).view(-1, 3, 2, 2)
        return arranged(values + 100 * rank() + 1000 * offset, inputs)

    def blank(shards=1):
        return arranged(full((2 * shards, 3, 2, 2), 0), outputs)

    mine, one, whole, each = given(), blank(), blank(2), [blank(), blank()]
    match call.removesuffix(" coalesced"):
        case "all_reduce":
            dist.all_reduce(mine)
        case "all_reduce_coalesced":
            dist.all_reduce_coalesced([mine])
        case "reduce":
            dist.reduce(mine, 0)
            return [] if rank() else [mine]
        case "broadcast":
            dist.broadcast(mine, 0)
        case "all_gather":
            dist.all_gather(each, mine)
        case "all_gather_single":
            maybe_coalesced(call, all_gather_single, whole, mine)
        case "reduce_scatter":
            dist.reduce_scatter(one, [mine, given(offset=1)])
        case "reduce_scatter_single":
            maybe_coalesced(call, reduce_scatter_single, one, given(2))
        case "gather":
            dist.gather(mine, None if rank() else each, 0)
        case "scatter":
            dist.scatter(one, None if rank() else [mine, given(offset=1)], 0)
        case "all_to_all":
            dist.all_to_all(each, [mine, given(offset=1)])
        case "all_to_all_single":
            dist.all_to_all_single(whole, given(2))
        case "send":
            transfer(by_rank(mine, one))
    return [mine, one, whole, *each]


def maybe_coalesced(call, function, *args):
    with dist._coalescing_manager() if call.endswith(" coalesced") else contextlib.nullcontext():
        function(*args)


def with_strides(call, *by_ranks):
    expected = outputs_of(call, "C", "C")
    return all(map(torch.equal, outputs_of(call, *by_rank(*by_ranks)), expected))


# A column gives the inputs' and the outputs' arrangement, and after "/" rank 1's if they differ.
# A cell gives gloo's outcome and then NCCL's: it Passes, Raises, or gives Wrong numbers.
STRIDES = """
                                  TC  CT  TT  SC  CS  LL  CC/LL  CC/TT
all_reduce                        ..  ..  PR  WR  ..  PP  WW     WR
reduce                            ..  ..  PR  WR  ..  PP  WW     WR
broadcast                         ..  ..  PR  WR  ..  PP  WW     WR
all_reduce_coalesced              ..  ..  PP  PR  ..  PP  PW     PW
all_gather                        PR  PP  PR  PR  PP  PP  PP     PR
all_gather_single                 PR  PR  PR  PR  PR  PP  PW     PR
all_gather_single coalesced       PW  PW  PW  PW  PW  PP  PW     PW
reduce_scatter                    WP  WR  PR  PP  WR  ..  ..     WR
reduce_scatter_single             PW  PW  PW  PW  PW  PP  WW     WW
reduce_scatter_single coalesced   PW  PW  PW  PW  PW  PP  WW     WW
gather                            PR  PW  PR  PR  PW  PP  PW     PR
scatter                           WW  WW  PP  WW  WW  PP  WW     WW
all_to_all                        PR  PR  PR  PR  PR  PP  PW     PR
all_to_all_single                 RR  WR  RR  RR  WR  PP  WW     RR
send                              RW  RW  RP  RR  RR  RP  RW     ..
"""


def claims_about_strides():
    columns, *rows = (line.split() for line in STRIDES.strip().splitlines())
    for row in rows:
        call = " ".join(row[: -len(columns)])
        for column, cell in zip(columns, row[-len(columns) :]):
            if cell == "..":
                continue
            program = functools.partial(with_strides, call, column[:2], column[-2:])
            says = [None, "not_contiguous", "invalid_buffer"][2 - cell.count("P")]
            gloo, nccl = ({"P": PASSES, "R": RAISES, "W": WRONG}[letter] for letter in cell)
            one_sided = "/" in column or (call == "send" and column[0] != column[1])
            gloo, nccl = (RAISES_ON_SOME if one_sided and o == RAISES else o for o in (gloo, nccl))
            yield f"{call} {column}", Claim(program, says, gloo, nccl)


# The order of calls.


def sends_first():
    dist.send(large(), other())
    dist.recv(large(), other())


def unbatched_exchange():
    wait_all(dist.isend(large(), other()), dist.irecv(large(), other()))


def unbatched_ring(connect_first=False):
    group, after, before = dist.new_group(), (rank() + 1) % 3, (rank() - 1) % 3
    calls = [(dist.isend, large(), after), (dist.irecv, large(), before)]
    for call, *args in calls[:: 1 if rank() else -1] if connect_first else ():
        call(*args, group).wait()
    wait_all(*[call(*args, group) for call, *args in calls])


def groups_in_opposite_orders(async_op):
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * rank()]
    handles = [dist.all_reduce(x(2), group=group, async_op=async_op) for group in groups]
    wait_all(*filter(None, handles))


def sorted_by_tag():
    buffers = [full((2,), by_rank(tag, 0)) for tag in (1, 2)]
    call = by_rank(dist.isend, dist.irecv)
    wait_all(*[call(buffers[tag - 1], other(), tag=tag) for tag in by_rank((1, 2), (2, 1))])
    return is_all(buffers[0], 1) and is_all(buffers[1], 2)


def half_batched():
    group = dist.new_group()
    dist.all_reduce(x(1), group=group)
    dist.recv(x(2), 0, group) if rank() else wait_all(*batch((dist.isend, x(2), 1), group=group))


def early_batch():
    group = dist.new_group()
    if rank() < 2:
        wait_all(*batch((by_rank(dist.isend, dist.irecv), x(2), other()), group=group))


def exchange_with_handles(use):
    received = full((2,), 0)
    use(batch((dist.isend, x(2), other()), (dist.irecv, received, other())))
    return is_all(received, 1)


def unpack(handles):
    sending, receiving = handles
    wait_all(sending, receiving)


def waited_twice():
    handle = by_rank(dist.isend, dist.irecv)(x(2), other())
    wait_all(handle, handle)


def with_a_late_partner(after_start):
    """Rank 0 has not got the sum yet when it runs `after_start`."""
    right = []
    for _ in range(3):
        buffer = x(2)
        time.sleep(0.05 * rank())
        right.append(after_start(buffer, dist.all_reduce(buffer, async_op=True)))
        dist.barrier()
    return all(right)


def read_too_early(buffer, handle):
    early = buffer.clone()
    handle.wait()
    return is_all(early, 2)


def send_never_waited():
    """Rank 0 drops its handle before rank 1 asks for the message."""
    if rank() == 0:
        return bool(dist.isend(x(2), 1))
    time.sleep(0.2)
    return is_all(transfer(full((2,), 0)), 1)


def on_two_streams():
    buffer = x(2)
    with torch.cuda.stream(torch.cuda.Stream()):
        buffer.add_(1)
    return is_all(buffer, 2)


def off_the_root():
    buffer = x(300)
    dist.reduce(buffer, 0)
    return is_all(buffer, 1 if rank() else 3)


def future_of(handle):
    try:
        handle.get_future()
    finally:
        handle.wait()


def to_itself():
    wait_all(*batch((dist.isend, x(2), rank()), (dist.irecv, x(2), rank())))


# What the ranks must agree about.


def summed(tensor, expected, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return is_all(tensor, expected)


def counting(*shape):
    return torch.arange(6.0, device=mplearn.device()).view(shape)


def other_shape():
    matrix = by_rank(counting(2, 3), counting(2, 3).T.contiguous())
    return summed(matrix, 2 * matrix.clone())


def other_dtype():
    return is_all(transfer(x(2, dtype=by_rank(torch.int32, torch.float32))), 1)


def other_root():
    buffer = full((2,), rank())
    dist.broadcast(buffer, rank())
    return is_all(buffer, 0)


def other_collective():
    buffer = x(2)
    dist.broadcast(buffer, 0) if rank() else dist.all_reduce(buffer)
    return is_all(buffer, 2)


def into_one_buffer():
    buffers = [x(2)] * 2
    dist.all_gather(buffers, full((2,), rank()))
    return is_all(buffers[0], 0) and is_all(buffers[1], 1)


def own_groups_only():
    group = dist.new_group(by_rank([0, 1], [1, 2], [1, 2]))
    buffer = full((2,), 10 ** rank())
    dist.all_reduce(buffer, group=group)
    return is_all(buffer, by_rank(11, 110, 110))


def premul_sum(dtype=torch.float32):
    return summed(x(2, dtype=dtype), 5, dist._make_nccl_premul_sum(by_rank(2.0, 3.0)))


def on_the_cpu():
    return summed(torch.ones(2), 2)


def gpu_tensor_over_gloo():
    transfer(x(2), group=dist.new_group(backend="gloo"))


def another_ranks_gpu():
    return summed(torch.ones(2, device="cuda:0"), 2)


def sent_as_an_object():
    dist.broadcast_object_list(objects := [x(2)])
    return objects[0].device == mplearn.device()


def all_on_one_gpu():
    torch.cuda.set_device(0)
    dist.all_reduce(x(2), group=dist.new_group())


def uneven(collective):
    collective(x(1), None if rank() else [x(1), x(2)], 0)


def does(function, *args, **kwargs):
    return functools.partial(function, *args, **kwargs)


SHORT, FLOAT8, BOOL, INT = torch.int16, torch.float8_e4m3fn, torch.bool, torch.int32
BY_LUCK = PASSES | WRONG
CAN_HANG = PASSES | HANGS

CLAIMS = {
    **dict(claims_about_strides()),
    # Deadlocks.
    "every rank sends first": Claim(sends_first, "p2p_cycle", HANGS, HANGS),
    "blocking calls on two groups in opposite orders": Claim(
        does(groups_in_opposite_orders, False), "group_order", HANGS, HANGS
    ),
    "a send against a barrier": Claim(
        lambda: dist.barrier() if rank() else dist.send(large(), 1),
        "p2p_against_collective",
        HANGS,
        HANGS | ABORTS,
    ),
    "a send with no receive": Claim(
        lambda: None if rank() else dist.send(large(), 1), "unmatched_p2p", HANGS, HANGS
    ),
    "a collective on one rank": Claim(
        lambda: None if rank() else summed(x(2), 2), "missing_collective", HANGS, HANGS
    ),
    "different tags": Claim(
        lambda: is_all(transfer(full((2,), other()), tag=rank()), 1), "tag_mismatch", HANGS, PASSES
    ),
    "each rank creates only its own group": Claim(
        own_groups_only, "group_members_mismatch", HANGS, FAILS, ranks=3
    ),
    # Mismatches.
    "another size": Claim(
        lambda: summed(x(by_rank(4, 500)), 2), "shape_mismatch", ABORTS, HANGS | WRONG
    ),
    "a larger receive buffer": Claim(
        lambda: is_all(transfer(full((by_rank(2, 4),), other())), 1),
        "shape_mismatch",
        WRONG,
        FAILS,
        alone=True,
    ),
    "another shape": Claim(other_shape, "shape_mismatch", WRONG, WRONG),
    "a flattened shape": Claim(
        lambda: summed(counting(*by_rank([6], [2, 3])), 2 * counting(*by_rank([6], [2, 3]))),
        None,
        PASSES,
        PASSES,
    ),
    "another dtype": Claim(other_dtype, "dtype_mismatch", WRONG, WRONG),
    "another reduction": Claim(
        lambda: summed(x(300), 2, by_rank(ReduceOp.SUM, ReduceOp.MAX)),
        "reduce_op_mismatch",
        WRONG,
        HANGS | WRONG,
    ),
    "another root": Claim(other_root, "root_mismatch", HANGS, HANGS | WRONG),
    "another collective": Claim(other_collective, "collective_mismatch", HANGS, HANGS | WRONG),
    "uneven gather": Claim(does(uneven, dist.gather), "shape_mismatch", *[RAISES_ON_SOME] * 2),
    "uneven scatter": Claim(
        lambda: dist.scatter(x(1 + rank()), None if rank() else [x(1), x(2)], 0),
        "shape_mismatch",
        *[RAISES_ON_SOME] * 2,
    ),
    # Calls that no backend can carry out.
    "one buffer for all ranks": Claim(into_one_buffer, "invalid_buffer", WRONG, WRONG),
    "a list that is too long": Claim(
        lambda: dist.all_gather([x(2), x(2), x(2)], x(2)), "invalid_buffer", RAISES, UNTESTED
    ),
    "a whole of the wrong size": Claim(
        lambda: all_gather_single(x(6), x(2)), "invalid_buffer", RAISES, RAISES
    ),
    "two dtypes in one call": Claim(
        lambda: all_gather_single(x(4, dtype=INT), x(2)), "invalid_buffer", RAISES, RAISES
    ),
    "split sizes that do not add up": Claim(
        lambda: dist.all_to_all_single(x(4), x(4), [2, 2], [1, 2]), "invalid_buffer", RAISES, RAISES
    ),
    "int16 all-reduce": Claim(
        lambda: summed(x(2, dtype=SHORT), 2), "invalid_buffer", RAISES, RAISES
    ),
    "int16 broadcast": Claim(
        lambda: dist.broadcast(x(2, dtype=SHORT), 0), "invalid_buffer", RAISES, RAISES
    ),
    "uint32 broadcast": Claim(
        lambda: dist.broadcast(x(2, dtype=torch.uint32), 0), "invalid_buffer", RAISES, RAISES
    ),
    "bitwise on floats": Claim(
        lambda: summed(x(2), 1, ReduceOp.BOR), "invalid_buffer", RAISES, RAISES
    ),
    "average of bools": Claim(
        lambda: summed(x(2, dtype=BOOL), 1, ReduceOp.AVG), "invalid_buffer", RAISES, RAISES
    ),
    "PREMUL_SUM of integers": Claim(does(premul_sum, INT), "invalid_buffer", RAISES, RAISES),
    "sparse all-reduce": Claim(
        lambda: dist.all_reduce(x(2).to_sparse()), "NotImplementedError", PASSES, RAISES
    ),
    "sparse broadcast": Claim(
        lambda: dist.broadcast(x(2).to_sparse(), 0), "NotImplementedError", RAISES, RAISES
    ),
    # Hazards in the order of calls.
    "unbatched exchange": Claim(unbatched_exchange, "ordering", PASSES, HANGS),
    "unbatched ring": Claim(unbatched_ring, "ordering", PASSES, HANGS, ranks=3, unbound=True),
    "unbatched ring on a bound group": Claim(
        does(unbatched_ring, connect_first=True), "ordering", PASSES, HANGS, ranks=3
    ),
    "asynchronous calls on two groups in opposite orders": Claim(
        does(groups_in_opposite_orders, True), "ordering", PASSES, CAN_HANG
    ),
    "receives sorted by tag": Claim(sorted_by_tag, "tags", PASSES, WRONG),
    "no source": Claim(
        lambda: dist.send(x(2), 0) if rank() else dist.recv(x(2)) == 1,
        "any_source",
        PASSES,
        RAISES_ON_SOME,
    ),
    "half batched": Claim(half_batched, "half_batched", PASSES, HANGS, unbound=True),
    "early batch": Claim(early_batch, "early_batch", PASSES, UNTESTED, ranks=3),
    "a group that one rank never creates": Claim(
        lambda: rank() == 2 or bool(dist.new_group([0, 1])),
        "group_creation",
        PASSES,
        CAN_HANG,
        ranks=3,
        alone=True,
    ),
    # Hazards with handles.
    "a batch's handles unpacked": Claim(
        does(exchange_with_handles, unpack), "batch_handles", PASSES, RAISES
    ),
    "a batch's second handle": Claim(
        does(exchange_with_handles, lambda h: wait_all(h[0], h[1])), "batch_handles", PASSES, RAISES
    ),
    "a batch's first and last handle": Claim(
        does(exchange_with_handles, lambda h: wait_all(h[0], h[-1])), None, PASSES, PASSES
    ),
    "only a batch's first handle": Claim(
        does(exchange_with_handles, lambda h: h[0].wait()),
        "batch_handles",
        WRONG,
        PASSES,
        alone=True,
    ),
    "waited twice": Claim(waited_twice, "waited_twice", HANGS, PASSES),
    "a receive with no partner": Claim(
        lambda: rank() or bool(dist.irecv(x(2), 1)), "no_partner", PASSES, HANGS, alone=True
    ),
    "never waited": Claim(
        does(with_a_late_partner, lambda buffer, handle: None if rank() else is_all(buffer, 2)),
        "never_waited",
        WRONG,
        BY_LUCK,
    ),
    "a send never waited": Claim(send_never_waited, "never_waited", HANGS, PASSES),
    "read before wait": Claim(
        does(with_a_late_partner, read_too_early), "used_before_wait", WRONG, BY_LUCK
    ),
    "the future of a send": Claim(
        lambda: future_of(by_rank(dist.isend, dist.irecv)(x(2), other())),
        "unsupported",
        RAISES,
        PASSES,
    ),
    "the future of a reduce-scatter": Claim(
        lambda: future_of(reduce_scatter_single(x(2), x(4), async_op=True)),
        "unsupported",
        RAISES,
        PASSES,
    ),
    # Hazards in one call.
    "reduce, off the root": Claim(off_the_root, "reduce_off_root", WRONG, PASSES, ranks=3),
    "stacked all-gather": Claim(lambda: all_gather_single(x(2, 3), x(3)), "shape", RAISES, PASSES),
    "stacked reduce-scatter": Claim(
        lambda: reduce_scatter_single(x(3), x(2, 3)), "shape", RAISES, PASSES
    ),
    "reduce-scatter into a scalar": Claim(
        lambda: reduce_scatter_single(x(), x(2)), "shape", ABORTS, PASSES
    ),
    "reduce-scatter into a flat shard": Claim(
        lambda: dist.reduce_scatter(x(6), [x(2, 3), x(2, 3)]), "shape", RAISES, PASSES
    ),
    "all-gather of scalars into vectors": Claim(
        lambda: dist.all_gather([x(1), x(1)], x()), "shape", RAISES, PASSES
    ),
    "uneven all-gather": Claim(
        lambda: dist.all_gather([x(1), x(2)], x(1 + rank())), "shape", RAISES, PASSES
    ),
    "uneven all-to-all": Claim(
        lambda: dist.all_to_all([x(1 + rank()), x(1 + rank())], [x(1), x(2)]),
        "shape",
        RAISES,
        PASSES,
    ),
    "uneven reduce-scatter": Claim(
        lambda: dist.reduce_scatter(x(1 + rank()), [x(1), x(2)]), None, PASSES, PASSES
    ),
    "all_gather_coalesced": Claim(
        lambda: dist.all_gather_coalesced([[x(2)], [x(2)]], [x(2)]), "unsupported", PASSES, RAISES
    ),
    "PREMUL_SUM": Claim(premul_sum, "unsupported", RAISES, PASSES),
    "bitwise": Claim(
        lambda: summed(x(2, dtype=INT), 1, ReduceOp.BOR), "unsupported", PASSES, RAISES
    ),
    "average of integers": Claim(
        lambda: summed(x(2, dtype=INT), 1, ReduceOp.AVG), "unsupported", RAISES, PASSES
    ),
    "int16 send": Claim(
        lambda: is_all(transfer(x(2, dtype=SHORT)), 1), "unsupported", PASSES, RAISES, alone=True
    ),
    "float8 all-reduce": Claim(
        lambda: dist.all_reduce(x(2, dtype=FLOAT8)),
        "unsupported",
        RAISES,
        PASSES | RAISES,
        alone=True,
    ),
    "float8 all-to-all": Claim(
        lambda: dist.all_to_all_single(x(2, dtype=FLOAT8), x(2, dtype=FLOAT8)),
        "unsupported",
        RAISES,
        PASSES,
    ),
    "float8 send": Claim(
        lambda: is_all(transfer(x(2, dtype=FLOAT8)).float(), 1), None, PASSES, PASSES
    ),
    "a batch to the rank itself": Claim(to_itself, "unsupported", RAISES, PASSES),
    # Hazards that need a GPU.
    "a CPU tensor": Claim(on_the_cpu, "device", PASSES, RAISES),
    "two devices in one operation": Claim(
        lambda: is_all(x(2) + torch.ones(2), 2), "device", UNTESTED, RAISES
    ),
    "a GPU tensor sent over gloo": Claim(gpu_tensor_over_gloo, "device", UNTESTED, FAILS),
    "another rank's GPU": Claim(
        another_ranks_gpu, "device", UNTESTED, RAISES_ON_SOME, own_gpus=True
    ),
    "a GPU tensor as an object": Claim(sent_as_an_object, "device", UNTESTED, WRONG, own_gpus=True),
    "two ranks on one GPU": Claim(
        all_on_one_gpu, "device", UNTESTED, RAISES, alone=True, unbound=True, own_gpus=True
    ),
    "two streams": Claim(on_two_streams, "stream_race", UNTESTED, BY_LUCK),
}

# Hazards that `device_id=` cures, and one that only `device_id=` has. These pass on NCCL.
SOUND_IN_THE_OTHER_SETUP = {
    "half batched, bound": Claim(half_batched, None, UNTESTED, PASSES),
    "early batch, bound": Claim(early_batch, None, UNTESTED, PASSES, ranks=3),
    "connected ring, unbound": Claim(
        does(unbatched_ring, connect_first=True), None, UNTESTED, PASSES, ranks=3, unbound=True
    ),
}

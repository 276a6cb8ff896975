"""What the meter counts under torch's own tools: DTensor, FSDP2, DDP and the compiler."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import mplearn
from mplearn.performance import restart_measuring
from mplearn.performance.meter import current_meter
from tests.performance.test_meter import devices, usage_of


@devices
def test_dtensor_counts_its_local_piece(device):
    def step():
        mesh = init_device_mesh("cpu", (4,))
        x = DTensor.from_local(torch.ones(32, 16, device=device), mesh, [Shard(1)])
        weight = DTensor.from_local(torch.ones(16, 64, device=device), mesh, [Shard(0)])
        weight = nn.Parameter(weight)
        restart_measuring()
        y = (x @ weight).redistribute(placements=[Replicate()]).to_local()
        (y * 2).sum().backward()

    done = mplearn.run(step, 4, measure=True)
    for used, events in zip(done.usage, done.trace):
        assert used.forward_flops == used.backward_flops == 2 * 32 * 16 * 64
        assert used.saved_bytes == 4 * 32 * 16
        # The partial product and its sum, or the sum and the next tensor, never a global input.
        assert 2 * 4 * 32 * 64 <= used.peak_bytes - used.live_bytes[0] <= 3 * 4 * 32 * 64 + 8
        assert [event.kind for event in events] == ["all_reduce"]


def test_dtensors_search_for_a_placement_does_not_count():
    def activate(sharded):
        x, mesh = torch.ones(50, 20), init_device_mesh("cpu", (4,))
        restart_measuring()
        # DTensor has no rule for mish, and tries its parts on whole meta tensors to find one.
        F.mish(DTensor.from_local(x, mesh, [Shard(0)]) if sharded else x)

    peaks = [[used.peak_bytes for used in usage_of(activate, s, ranks=4)] for s in (True, False)]
    assert peaks[0] == peaks[1]


def test_a_compiled_module_is_counted():
    def step():
        torch.compile(nn.Linear(5, 7), backend="eager")(torch.ones(3, 5)).sum().backward()

    assert usage_of(step).flops == 2 * 210


def test_fsdp2_holds_few_whole_layers_at_a_time():
    layers, layer_bytes = 12, 4 * 64 * 64

    def forward_and_backward(reshard):
        mesh = init_device_mesh("cpu", (4,))
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(layers)))
        for part in [*model, model]:
            fully_shard(part, mesh=mesh, reshard_after_forward=reshard)
        restart_measuring()
        loss = model(torch.ones(1, 64, requires_grad=True)).sum()
        after_forward = current_meter().usage().live_bytes[-1]
        loss.backward()
        return after_forward

    kept, freed = (mplearn.run(forward_and_backward, 4, (r,), measure=True) for r in (False, True))
    assert kept.results[0] - freed.results[0] == layers * layer_bytes
    used = freed.usage[0]
    assert (used.forward_flops, used.backward_flops) == (layers * 2 * 64**2, layers * 4 * 64**2)
    assert used.saved_bytes == layers * 4 * 64  # each layer's input, and no weight
    assert used.live_bytes[0] // layer_bytes == layers // 4
    assert used.peak_bytes < layers * layer_bytes < kept.usage[0].peak_bytes


def test_ddp_overlaps_its_all_reduce_with_backward():
    def train():
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.25)
        for _ in range(3):  # DDP settles its buckets in the second step
            restart_measuring()
            model(torch.ones(8, 256)).sum().backward()

    done = mplearn.run(train, 2, measure=True)
    assert done.usage[0].flops == (4 + 7) * 2 * 8 * 256**2  # the input needs no gradient
    timeline = done.timeline()
    assert 0 < timeline.seconds_of("waiting")[0] < timeline.seconds_of("communication")[0]


def test_a_finished_call_keeps_no_buffer_alive():
    def program():
        torch.distributed.all_reduce(torch.ones(100), async_op=True).wait()
        torch.ones(100)

    assert mplearn.run(program, 2, measure=True).usage[0].peak_bytes == 400

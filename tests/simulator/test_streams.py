"""Streams and events behave as CUDA's do."""

import copy
import threading

import pytest
import torch

import mplearn


def the_interface():
    cuda, gpu = torch.cuda, torch.device("cuda", torch.cuda.current_device())
    default, side, urgent = cuda.current_stream(), cuda.Stream(), cuda.Stream(gpu, priority=-1)
    assert default == cuda.default_stream() != side and len({default, cuda.current_stream()}) == 1
    assert (default.cuda_stream, side.device, side.priority, urgent.priority) == (0, gpu, 0, -1)
    assert isinstance(side, cuda.Stream | None) and isinstance(side, torch.Stream)
    assert cuda.ExternalStream(side.cuda_stream) == side and not cuda.is_current_stream_capturing()
    with cuda.stream(side), cuda.StreamContext(None):
        assert cuda.current_stream() == torch.accelerator.current_stream() == side
        with torch.Stream(device="cuda") as generic:
            assert cuda.current_stream() == generic != side
        assert cuda.current_stream() == side
    assert cuda.current_stream() == default

    other = cuda.Stream(1 - gpu.index)
    with other:
        assert (cuda.current_device(), cuda.current_stream(gpu)) == (1 - gpu.index, default)
    assert (cuda.current_device(), cuda.current_stream(other.device).cuda_stream) == (gpu.index, 0)
    torch.accelerator.set_stream(side)
    assert cuda.current_stream() == side
    cuda.set_stream(default)

    start, end = cuda.Event(enable_timing=True), torch.Event("cuda", enable_timing=True)
    assert isinstance(start, cuda.Event) and isinstance(end, torch.Event) and start.query()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    torch.ones(2, device=gpu).record_stream(side)
    assert side.record_event(end) is end and end.device == gpu
    with pytest.raises(ValueError, match="enable_timing=True"):
        start.elapsed_time(side.record_event())
    with pytest.raises(RuntimeError, match="does not match recording stream's device"):
        start.record(other)
    torch.accelerator.synchronize()
    assert start.elapsed_time(end) > 0 and side.query()
    with pytest.raises(ValueError, match="Expected a cuda device"):
        cuda.Stream("cpu")
    with pytest.raises(TypeError, match="cannot pickle 'Stream'"):
        copy.deepcopy(side)
    assert torch.Stream("cpu").device.type == "cpu"


def test_the_interface():
    real = torch.Stream, torch.Event
    assert not mplearn.run(the_interface, 2, gpus=True).hazards
    assert (torch.Stream, torch.Event) == real


@pytest.mark.full
def test_each_thread_has_its_own_current_stream():
    def program():
        side, seen = torch.cuda.Stream(), []

        def load():
            seen.append(torch.cuda.current_stream() == torch.cuda.default_stream())
            with torch.cuda.stream(side):
                seen.append(torch.ones(2, device="cuda"))

        with torch.cuda.stream(torch.cuda.Stream()):
            thread = threading.Thread(target=load)
            thread.start()
            thread.join()  # which orders nothing on the GPU
        seen[1].sum()
        return seen[0]

    run = mplearn.run(program, 1, gpus=True)
    assert run.results == [True] and [hazard.kind for hazard in run.hazards] == ["stream_race"]

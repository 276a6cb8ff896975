import dataclasses
import json

import pytest

from mplearn import UsageError
from mplearn.performance import Hardware, Link
from mplearn.performance.hardware import A100, H100, resolve

KB, MB, GB = 2**10, 2**20, 2**30

# All-reduce on 8 GPUs, from stas00/ml-engineering: bytes, microseconds, and the error that
# docs/measuring.md states for that size. The H200 times are size over algorithm bandwidth.
SWEEPS = {
    "8xA100": [
        (32 * KB, 43.83, 0.09),
        (1 * MB, 101.9, 0.54),
        (16 * MB, 276.6, 0.41),
        (64 * MB, 684.6, 0.22),
        (512 * MB, 4218.4, 0.05),
        (16 * GB, 127997, 0.01),
    ],
    "8xH200": [
        (32 * KB, 32 * KB / 0.82e3, 0.01),
        (1 * MB, MB / 22.82e3, 0.05),
        (16 * MB, 16 * MB / 125.65e3, 0.25),
        (64 * MB, 64 * MB / 198.01e3, 0.17),
        (512 * MB, 512 * MB / 257.31e3, 0.05),
        (16 * GB, 16 * GB / 275.58e3, 0.01),
    ],
}
# That sweep reduces in the switch, which lifts the bus bandwidth from 370 to 480 GB/s.
H200 = dataclasses.replace(H100, within_node=Link(bandwidth=480e9, latency=40e-6))

FIGURES = {
    "matmul_flops": 100,
    "memory_bytes": 1e6,
    "memory_bandwidth": 10,
    "within_node": {"bandwidth": 100, "latency": 1},
    "between_nodes": {"bandwidth": 10, "latency": 2},
}


@pytest.fixture
def file_of(tmp_path):
    def write(content):
        path = tmp_path / "mine.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


@pytest.mark.parametrize(("system", "hardware"), [("8xA100", A100), ("8xH200", H200)])
def test_all_reduce_agrees_with_published_sweeps(system, hardware):
    for size, microseconds, error in SWEEPS[system]:
        predicted = 1e6 * hardware.collective_seconds("all_reduce", size, 8)
        assert predicted == pytest.approx(microseconds, rel=error)


@pytest.mark.parametrize(
    ("kind", "ranks", "nodes", "seconds"),
    [
        ("all_reduce", 4, 1, 1 + 1200 / 100),
        ("all_gather", 4, 1, 1 + 600 / 100),
        ("reduce_scatter", 4, 1, 1 + 600 / 100),
        ("all_to_all", 4, 1, 1 + 600 / 100),
        ("broadcast", 4, 1, 1 + 800 / 100),
        ("barrier", 4, 1, 1),
        ("send", 2, 1, 1 + 800 / 100),
        ("send", 2, 2, 2 + 800 / 10),
        ("all_reduce", 4, 4, 2 + 1200 / 10),
        ("all_reduce", 4, 2, 2 + 1200 / 20),  # two links leave each node
        ("all_reduce", 40, 2, 2 + 1560 / 100),  # twenty do, so the links within are the slower
        ("all_to_all", 4, 2, 2 + 400 / 10),  # half of the pieces leave the node
        ("all_reduce", 1, 1, 0),
    ],
)
def test_a_collectives_cost(file_of, kind, ranks, nodes, seconds):
    hardware = resolve(file_of(FIGURES))
    assert hardware.collective_seconds(kind, 800, ranks, nodes) == pytest.approx(seconds)


@pytest.mark.parametrize("arguments", [("allreduce", 8, 2), ("send", -1, 2), ("send", 8, 2, 3)])
def test_an_impossible_collective_is_refused(arguments):
    with pytest.raises(UsageError):
        A100.collective_seconds(*arguments)


def test_a_kernel_takes_the_longest_of_three_times(file_of):
    hardware = resolve(file_of(FIGURES | {"kernel_latency": 2}))
    assert [hardware.kernel_seconds(*work) for work in [(500, 10), (500, 70), (1, 1)]] == [5, 7, 2]


@pytest.mark.parametrize("name", ["t4", "a100", "H100"])
def test_named_hardware_says_what_is_assumed(name):
    hardware = resolve(name)
    assert hardware.name == name.upper()
    assert resolve(hardware) is hardware
    assert hardware.matmul_flops < hardware.peak_flops
    assert "Assumed:" in hardware.source


def test_a_file_can_change_a_few_figures_or_give_them_all(file_of):
    slow = resolve(str(file_of({"like": "a100", "between_nodes": {"bandwidth": 1e9}})))
    link = Link(bandwidth=1e9, latency=A100.between_nodes.latency)
    assert slow == dataclasses.replace(A100, name="mine", source="", between_nodes=link)
    assert resolve(file_of(dataclasses.asdict(H100))) == H100


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "cannot be read as JSON"),
        ("[1]", "expected an object"),
        ({"matmul_flops": 1}, "give memory_bytes, memory_bandwidth, within_node and between_nodes"),
        ({"like": "v100"}, "like must be one of t4, a100, h100"),
        (FIGURES | {"flops": 1}, "there is no key 'flops'"),
        (FIGURES | {"matmul_flops": "fast"}, "matmul_flops must be a finite number above 0"),
        (FIGURES | {"memory_bandwidth": 0}, "memory_bandwidth must be"),
        (FIGURES | {"memory_bytes": float("nan")}, "memory_bytes must be"),
        (FIGURES | {"memory_bytes": True}, "memory_bytes must be"),
        (FIGURES | {"name": 3}, "name must be a string"),
        (FIGURES | {"within_node": 5}, "within_node needs a bandwidth and a latency"),
        (FIGURES | {"within_node": {"bandwidth": 5}}, "in within_node, give latency"),
        ({"like": "t4", "between_nodes": {"latency": -1}}, "in between_nodes, latency must be"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(file_of, content, complaint):
    with pytest.raises(UsageError, match=f"mine.json.*{complaint}") as refusal:
        resolve(file_of(content))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("hardware", ["v100", "missing.json", ".", None, 0, FIGURES])
def test_unknown_hardware_is_refused_with_the_choices(hardware):
    with pytest.raises(UsageError, match="t4, a100, h100, a JSON file or a Hardware"):
        resolve(hardware)


def test_the_dataclass_checks_its_figures_too():
    with pytest.raises(UsageError, match="within_node needs"):
        Hardware(name="mine", **FIGURES)

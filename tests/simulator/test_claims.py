"""The simulator's statements about gloo and NCCL are true. The table is in `claims.py`."""

import ast
import contextlib
import functools
import re
import warnings

import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.launch.backends import gpu_count
from mplearn.tracing.hazard_kinds import KINDS
from tests.simulator import claims
from tests.simulator.claims import ABORTS, CLAIMS, HANGS, PASSES, RAISES, RAISES_ON_SOME, WRONG
from tests.support import ROOT, one_line
from tests.watching.training_programs import CASES as TRAINING_CASES

pytestmark = [
    pytest.mark.usefixtures("shared_modules"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

ALL = CLAIMS | claims.SOUND_IN_THE_OTHER_SETUP
SECONDS_FOR_A_HANG = {"gloo": 4, "nccl": 15}
# What these words in "Fails on:" promise of a backend.
PROMISES = {
    "{} passes": PASSES,
    "{}, which raises": RAISES_ON_SOME,
    "{}, where it raises": RAISES,
    "{}, which gives wrong numbers": WRONG,
    "{}, which hangs": HANGS,
    "{}, which crashes": ABORTS,
}


def program_of(name):
    return ALL[name].program()


@functools.cache
def simulated(name):
    """What the simulator names, on which backends that fails, and its "Fails on:" lines."""
    claim = CLAIMS[name]
    try:
        run = mplearn.run(program_of, claim.ranks, (name,), gpus=True)
    except mplearn.RankError as error:
        return error.exception, None, []
    except mplearn.Error as error:
        (text,) = re.findall(r"Fails on: (.*?)\. Fix:", one_line(error))
        return error.cause, {"gloo"} if "NCCL ignores" in text else {"gloo", "nccl"}, [text]
    if not run.hazards:
        assert False not in run.results
        return None, set(), []
    hazards = [hazard for hazard in run.hazards if hazard.kind == claim.says] or run.hazards
    backends = {backend for hazard in hazards for backend in hazard.backends}
    return hazards[0].kind, backends, [hazard.fails_on for hazard in hazards]


@pytest.mark.parametrize("name", CLAIMS)
def test_the_simulator_says_what_the_table_says(name):
    claim = CLAIMS[name]
    says, fails_on, texts = simulated(name)
    assert says == claim.says
    for backend, outcomes in {"gloo": claim.gloo, "NCCL": claim.nccl}.items():
        if outcomes and fails_on is not None and says != "device":
            if backend.lower() in fails_on:
                assert outcomes != PASSES, backend
            else:
                assert outcomes >= PASSES, backend
        for words, promised in PROMISES.items():
            if any(words.format(backend) in text and " or " not in text for text in texts):
                assert outcomes <= promised, words.format(backend)


def test_every_kind_and_every_statement_has_a_case():
    # `no_main_guard` is about how Python starts processes, which is the same on every backend.
    # The watches' kinds are the same on every backend too, and have their cases in tests/watching.
    elsewhere = {"no_main_guard", "file_race", "hash_order"}
    elsewhere |= {case.kind for case in TRAINING_CASES.values()}
    elsewhere.add("unlike_calls")  # its cases are in tests/tracing
    elsewhere.add("out_of_memory")  # its cases are in tests/performance
    assert KINDS.keys() - {claim.says for claim in CLAIMS.values()} == elsewhere - {None}
    statements = {
        node.value
        for package in ("simulator", "tracing")
        for path in (ROOT / "src/mplearn" / package).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant)
        and re.fullmatch(r"(gloo|NCCL|GPUs)(,|;| and| \(| with).*[^.\n]", str(node.value))
    }
    tested = {text for name in CLAIMS for text in simulated(name)[2]}
    assert len(statements) > 20 and statements - tested == set()


def outcome_on_this_rank(name, may_raise=False):
    warnings.simplefilter("ignore")
    bound_to = dist.group.WORLD.bound_device_id
    if ALL[name].unbound:  # new groups inherit it
        dist.group.WORLD.bound_device_id = None
    try:
        is_right = program_of(name) is not False
        if mplearn.device().type == "cuda":
            torch.cuda.synchronize()  # a call that hangs holds the GPU, and not Python
    except Exception:
        if may_raise:
            raise
        return "raises"
    finally:
        dist.group.WORLD.bound_device_id = bound_to
    return "passes" if is_right else "wrong"


def worst(outcomes):
    return max(outcomes, key=["passes", "wrong", "raises"].index)


def names(backend, alone):
    """The claims that need a launch of their own, or those that can share one."""
    return [
        name
        for name, claim in ALL.items()
        if (outcomes := getattr(claim, backend))
        and alone == (claim.alone or not outcomes <= PASSES | RAISES | WRONG)
    ]


def check_together(options, ranks):
    backend = options["backend"]
    chosen = [name for name in names(backend, alone=False) if ALL[name].ranks == ranks]
    # With no trace, mplearn leaves every call to the backend.
    run = mplearn.run(
        lambda: list(map(outcome_on_this_rank, chosen)), ranks, trace=False, **options
    )
    outcomes = dict(zip(chosen, map(worst, zip(*run.results))))
    assert chosen
    assert {
        name: got for name, got in outcomes.items() if got not in getattr(ALL[name], backend)
    } == {}


def check_alone(options, name):
    backend, claim = options["backend"], ALL[name]
    options |= {"timeout": SECONDS_FOR_A_HANG[backend], "trace": False}
    try:
        outcome = worst(
            mplearn.run(outcome_on_this_rank, claim.ranks, (name, True), **options).results
        )
    except mplearn.RankError as error:
        outcome = (
            "raises" if error.exception else "hangs" if "still running" in str(error) else "aborts"
        )
    assert outcome in getattr(claim, backend)


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_gloo(ranks):
    check_together({"backend": "gloo"}, ranks)


@pytest.mark.full
@pytest.mark.parametrize("name", names("gloo", alone=True))
def test_on_gloo_where_it_can_hang(name):
    mplearn.run(int, 1, backend="gloo")  # the first start is slow, and would look like a hang
    check_alone({"backend": "gloo"}, name)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3])
def test_on_nccl(ranks, nccl):
    check_together(nccl(ranks), ranks)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", names("nccl", alone=True))
def test_on_nccl_where_it_can_hang(name, nccl):
    if ALL[name].own_gpus and gpu_count() < ALL[name].ranks:
        pytest.skip("needs a GPU for each rank")
    check_alone(nccl(ALL[name].ranks), name)


BAD_START = """
import os, sys, torch, torch.distributed as dist
backend, folder, mistake = sys.argv[1:]
rank = int(os.environ["RANK"])
device = torch.device("cpu" if backend == "gloo" else f"cuda:{rank % torch.cuda.device_count()}")
name = rank if mistake == "different_addresses" else "store"
dist.init_process_group(
    backend,
    store=dist.FileStore(f"{folder}/{name}", -1),
    rank=0 if mistake == "duplicate_rank" else rank,
    world_size=3 if mistake == "wrong_world_size" else 2,
)
x = torch.ones(1, device=device)
dist.all_reduce(x)
print(x.item())
"""


@pytest.mark.full
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "mistake", [None, "duplicate_rank", "wrong_world_size", "different_addresses"]
)
def test_a_bad_start_hangs_or_raises(mistake, backend, nccl, tmp_path):
    options = nccl(2) if backend == "nccl" else {"backend": "gloo", "gpus": False}
    (script := tmp_path / "start.py").write_text(BAD_START)
    limit = 3 * SECONDS_FOR_A_HANG[backend] if mistake else None
    with pytest.raises(mplearn.RankError) if mistake else contextlib.nullcontext():
        mplearn.run_script(script, 2, [backend, tmp_path, mistake], timeout=limit, **options)

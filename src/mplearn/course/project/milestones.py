"""The layouts in which each milestone's script is run. The brief promises nothing beyond these."""

from dataclasses import KW_ONLY, dataclass

from mplearn.wording import count

STEPS = 3  # of a run that is verified
RESUMED_STEPS = 2


@dataclass(frozen=True)
class LaunchPlan:
    ranks: int
    _: KW_ONLY
    nodes: int = 1
    gpus: bool = True
    is_metered: bool = False  # for FLOPs and activations, which doubles the time of a run
    tp: int = 1
    pp: int = 1
    cp: int = 1
    microbatches: int = 1
    sequence_parallel: bool = False
    zero: bool = False
    clips: bool = False
    batch: int = 4
    seq: int = 24
    has_empty_row: bool = False  # in the first step, one sequence has no target
    # The model. In a relay, the first launch's holds.
    layers: int = 2
    vocab: int = 101
    is_tied: bool = True

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def layout_flags(self) -> list[str]:
        names = "tp", "pp", "cp", "microbatches"
        flags = [f"--{name} {getattr(self, name)}" for name in names if getattr(self, name) > 1]
        flags += ["--sequence-parallel"] * self.sequence_parallel + ["--zero 1"] * self.zero
        return " ".join(flags).split()

    @property
    def label(self) -> str:
        where = f" on {self.nodes} nodes" * (self.nodes > 1) + " without GPUs" * (not self.gpus)
        flags = " ".join([*self.layout_flags, *["--clip C"] * self.clips])
        return count(self.ranks, "rank") + where + f" with {flags}" * bool(flags)


@dataclass(frozen=True)
class MilestonePlan:
    launches: tuple[LaunchPlan, ...]
    # Each is one training run in several launches, of which each resumes from the one before it.
    relays: tuple[tuple[LaunchPlan, ...], ...] = ()
    is_native: bool = False  # it is written with PyTorch's own APIs

    @property
    def runs(self) -> list[tuple[LaunchPlan, ...]]:
        """None of these depends on another."""
        return [*((launch,) for launch in self.launches), *self.relays]


_MILESTONES = (
    MilestonePlan(
        (
            LaunchPlan(3, is_metered=True, batch=6),
            LaunchPlan(4, nodes=2, has_empty_row=True, is_tied=False),
            LaunchPlan(2, gpus=False, layers=1),
            LaunchPlan(1, layers=1),
        )
    ),
    MilestonePlan(
        (
            LaunchPlan(3, is_metered=True, tp=3),
            LaunchPlan(2, nodes=2, tp=2, vocab=1001, layers=1, is_tied=False),
            LaunchPlan(2, gpus=False, tp=2, layers=1),
        )
    ),
    MilestonePlan(
        (
            LaunchPlan(3, is_metered=True, pp=3, microbatches=6, batch=6, layers=3, is_tied=False),
            LaunchPlan(4, nodes=2, pp=4, microbatches=2, layers=5),
            LaunchPlan(2, gpus=False, pp=2, microbatches=11, batch=11, has_empty_row=True),
            LaunchPlan(1, microbatches=2, layers=1),
        )
    ),
    MilestonePlan(
        (
            LaunchPlan(3, is_metered=True, tp=3, sequence_parallel=True),
            LaunchPlan(2, nodes=2, tp=2, sequence_parallel=True, layers=1, is_tied=False),
            LaunchPlan(3, is_metered=True, cp=3, batch=8, seq=30),
            LaunchPlan(2, nodes=2, cp=2, seq=20, layers=1, is_tied=False),
            LaunchPlan(2, gpus=False, tp=2, sequence_parallel=True, layers=1),
            LaunchPlan(2, gpus=False, cp=2, layers=1),
        )
    ),
    MilestonePlan(
        (
            LaunchPlan(4, cp=2, clips=True, layers=1, is_tied=False),
            LaunchPlan(3, microbatches=2, zero=True, clips=True, batch=6),
            LaunchPlan(4, gpus=False, tp=2, pp=2, microbatches=2, clips=True),
            LaunchPlan(
                16,
                nodes=2,
                tp=2,
                pp=2,
                cp=2,
                sequence_parallel=True,
                zero=True,
                clips=True,
                batch=2,
                seq=40,
            ),
        )
    ),
    MilestonePlan(
        (),
        relays=(
            (
                LaunchPlan(8, nodes=2, tp=2, pp=2, zero=True, layers=3),
                LaunchPlan(3, tp=3),
                LaunchPlan(6, gpus=False, pp=3, zero=True),
            ),
            (LaunchPlan(4, cp=2, zero=True, layers=1, is_tied=False), LaunchPlan(2, tp=2)),
        ),
    ),
    MilestonePlan(
        (LaunchPlan(2, gpus=False, tp=2, layers=1),),
        relays=(
            (
                LaunchPlan(2, gpus=False, pp=2, microbatches=2, clips=True, is_tied=False),
                LaunchPlan(2, gpus=False, pp=2, microbatches=2, clips=True),
            ),
            (
                LaunchPlan(8, nodes=2, tp=2, pp=2, microbatches=2, clips=True),
                LaunchPlan(2, gpus=False, pp=2, microbatches=2, clips=True),
            ),
        ),
        is_native=True,
    ),
)
MILESTONE_PLANS = {f"project_{number}": plan for number, plan in enumerate(_MILESTONES, 1)}

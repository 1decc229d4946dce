"""The tilings of the Hopper kernels, and which one a problem gets."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from fa_kernels.attention import tile_lists
from fa_kernels.attention.problem import Spec

# The widths of K and V that kernels are built for. Narrower tensors take the next that holds them.
WIDTHS = (
    *((width, width) for width in (32, 64, 80, 96, 128, 160)),
    *((192, 128), (192, 192), (256, 256)),
)
_BARRIER_BYTES = 1024  # They need far less, but the tiles align the whole to this.
_Choice = TypeVar("_Choice")


def _row_bytes(width: int) -> int:
    """A row of a tile is made of slabs of 64 columns."""
    return -(-width // 64) * 128


@dataclass(frozen=True)
class Forward:
    """The macros of `cuda/sm90_forward.cu`, and how it is launched."""

    head_dim: int
    value_dim: int
    consumers: int  # warpgroups of 64 queries
    block_n: int
    stages: int = 2  # buffers of K, and of V
    q_stages: int = 2
    staging_columns: int = 64  # how much of O a warp sends at a time
    overlap: bool = True  # a warpgroup's softmax runs behind its own P V
    pingpong: bool = True  # warpgroups take turns at the Tensor Cores
    lazy_rescale: bool = True  # weights are first tried with the references as they are
    persistent: bool = True  # one block an SM, which takes job after job

    source = "sm90_forward.cu"

    @property
    def block_m(self) -> int:
        """Queries of a job."""
        return 64 * self.consumers

    @property
    def reason(self) -> str:
        """What limits the tiles."""
        registers = self.block_n * (3 + self.overlap) // 4 + self.value_dim // 2
        return (
            f"{self.consumers} consumer warpgroups each keep S, P and O of 64 queries in "
            f"{registers} registers a thread; K and V have {self.stages} buffers each"
        )

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        k, v = _row_bytes(self.head_dim), _row_bytes(self.value_dim)
        queries = self.block_m * (self.q_stages * k + 2 * self.staging_columns)
        return queries + self.stages * self.block_n * (k + v) + _BARRIER_BYTES


@dataclass(frozen=True)
class Backward:
    """The macros of the backward kernel, and how it is launched."""

    head_dim: int
    value_dim: int
    block_m: int
    stages: int = 2  # buffers of Q and dO
    k_stages: int = 1  # buffers of K; with 2, a job's last dQ is computed during the next job
    folded: bool = False  # the Tensor Cores subtract the LSE and delta; not with rules or dropout
    staging_columns: int = 64  # how much of dK or dV a warp sends at a time
    persistent: bool = True
    parts: int = 0  # jobs that share out a key head's query heads; 0: as many as pay

    block_n = 128  # keys of a job
    consumers = 2

    @property
    def paired(self) -> bool:
        """Whether two blocks share a job, because one has too few registers for its dK and dV."""
        return self.head_dim + self.value_dim > 320

    @property
    def source(self) -> str:
        """The kernel's file."""
        return "sm90_backward_wide.cu" if self.paired else "sm90_backward.cu"

    @property
    def blocks(self) -> int:
        """How many blocks share a job."""
        return 2 if self.paired else 1

    @property
    def reason(self) -> str:
        """What limits the tiles."""
        if self.paired:
            return "2 blocks share the keys; their shared memory is full of K, V, Q, dO and dS"
        registers = (self.head_dim + self.value_dim) // 2 + self.block_m
        return f"2 consumer warpgroups keep dK, dV, S and dP in {registers} registers a thread"

    @property
    def term_bytes(self) -> int:
        """A query's share of `fa::RowTerms`."""
        return 32 if self.folded else 8

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        m, n = self.block_m, self.block_n
        k, v = _row_bytes(self.head_dim), _row_bytes(self.value_dim)
        # Each block of a pair has half of the keys, and two slabs of the other's K.
        keys = n // 2 * (k + v + 2 * 128) if self.paired else n * (self.k_stages * k + v)
        tiles = keys + self.stages * m * (k + v) + 4 * m * n + 256 * self.staging_columns
        terms = (4 if self.paired else self.stages) * m * self.term_bytes
        return tiles + -(-terms // _BARRIER_BYTES) * _BARRIER_BYTES + _BARRIER_BYTES


def macros(tiling: Forward | Backward) -> dict[str, object]:
    """The fields that the kernel is compiled with."""
    fields = dataclasses.asdict(tiling).items()
    return {name.upper(): int(x) for name, x in fields if name not in ("persistent", "parts")}


def _widths(spec: Spec) -> tuple[int, int]:
    return next((k, v) for k, v in WIDTHS if k >= spec.head_dim and v >= spec.value_dim)


def forward(spec: Spec) -> dict[Forward, float]:
    """The tilings to choose from, each with its relative speed on long sequences."""
    k, v = _widths(spec)
    listed, score_mod = tile_lists.walked(spec), spec.has("score_captures")
    if k <= 64:
        # Here the softmax takes as long as the multiplies, and a third warpgroup fills the gaps
        # that two leave. That leaves no registers for overlap.
        speeds = {(3, 128): 1.0, (4, 64): 0.95, (2, 128): 0.78}
        if listed or score_mod:  # Both need registers, and smaller tiles skip more.
            speeds = {(2, 128): 1.0}
        return {
            Forward(k, v, *size, stages=4, overlap=False): speed for size, speed in speeds.items()
        }
    if k <= 128:
        two = Forward(k, v, 2, 128, staging_columns=128)
        three = Forward(k, v, 3, 96, overlap=False)
        return {two: 1.0} if k == 128 or listed or score_mod else {three: 1.0, two: 0.87}
    if v <= 192:
        return {Forward(k, v, 2, 128 if v == 128 else 96, q_stages=1): 1.0}
    return {Forward(k, v, 2, 64, q_stages=1, staging_columns=128): 1.0}


def soonest(
    choices: Sequence[tuple[_Choice, int, float]], heads: int, queries: int, processors: int
) -> _Choice:
    """The choice that ends soonest, counting the rows and the SMs that it leaves idle.

    Each comes with the queries of its jobs and its relative speed. `heads` counts the whole batch.
    """
    if len(choices) == 1:
        return choices[0][0]
    durations = [
        -(heads * (-queries // rows) // processors) * (rows / speed) for _, rows, speed in choices
    ]
    return choices[durations.index(min(durations))][0]


def backward(spec: Spec) -> Backward:
    """As many queries a step as the registers hold beside dK and dV."""
    k, v = _widths(spec)
    score_mod = spec.has("score_captures")
    folded = not (spec.dropout_p or score_mod or set(spec.rules) - {"Mask"})
    if k <= 64:
        return Backward(k, v, 64 if spec.dropout_p or score_mod else 128, k_stages=2, folded=folded)
    if k <= 96:
        return Backward(k, v, 64, k_stages=2, folded=folded)
    if k <= 128:  # From here on, a second buffer of K gains nothing.
        return Backward(k, v, 64, staging_columns=128, folded=folded)
    if k + v <= 320:  # From here on, registers or shared memory leave no room for folding.
        return Backward(k, v, 48)
    return Backward(k, v, 64 if k == 192 else 48)

"""The arguments of a checked call, on their way from a public function to `dispatch`.

They are flat tuples of tensors and numbers, which is what autograd can save and what a
`torch.library` operator can take.
"""

from typing import NamedTuple

from torch import Tensor


class Extras(NamedTuple):
    """The tensors beside q, k and v. `Problem` describes those of the same name."""

    mask: Tensor | None = None  # 4-d, not yet broadcast
    alibi: Tensor | None = None  # (H,) or (B, H)
    rng: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None
    # Bounds that were given as 0-d tensors. Reading them earlier would break torch.compile's graph.
    longest_q: Tensor | None = None
    longest_k: Tensor | None = None


class Options(NamedTuple):
    """The numbers and flags. `Problem` describes those of the same name."""

    scale: float | None  # of any sign; None: 1 / sqrt(head dim)
    left: int
    right: int
    top_left: bool
    softcap: float
    dropout_p: float
    deterministic: bool
    tf32: bool
    kernel: str | None
    max_seqlen_q: int = 0  # for packed sequences
    max_seqlen_k: int = 0


NO_EXTRAS = Extras()

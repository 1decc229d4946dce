"""A mask that takes no memory until something reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fa_kernels.attention.api.huggingface import layouts

_aten = torch.ops.aten
# Checkpointing, FSDP and device maps do these to every argument of a layer.
_MOVES = (_aten.detach, _aten.alias, _aten.to, _aten._to_copy)


class LazyMask(Tensor):
    """To torch, the tensor that `build` returns. The first operation on it calls `build`."""

    build: Callable[[], Tensor]
    built: Tensor | None
    fa_pattern: layouts.Pattern
    # None once torch has had the values, and may have changed them.
    fa_layout: layouts.Layout | None
    # For a band that ends at the last key: the device's name, batch, queries, keys, and the window.
    whole_band: tuple[Any, ...] | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        build: Callable[[], Tensor],
        pattern: layouts.Pattern,
        layout: layouts.Layout | None,
    ) -> "LazyMask":
        mask: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.build, mask.built = build, None
        mask.fa_pattern, mask.fa_layout, mask.whole_band = pattern, layout, None
        if type(layout) is layouts.Band and layout.keys == shape[3] and not layout.top_left:
            mask.whole_band = str(mask.device), shape[0], *shape[2:], layout.left, layout.right
        return mask

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = self.build().contiguous()
        return self.built

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense())

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        mask, kwargs = args[0] if args else None, kwargs or {}
        if op.overloadpacket in _MOVES and isinstance(mask, cls) and mask.built is None:
            moved = op(torch.empty(0, dtype=mask.dtype, device=mask.device), *args[1:], **kwargs)
            if moved.is_floating_point():
                return mask._moved(moved.dtype, moved.device)

        def values(x: LazyMask) -> Tensor:
            x.fa_layout = None
            return x.dense()

        args, kwargs = tree_map_only(cls, values, (args, kwargs))
        return op(*args, **kwargs)

    def _moved(self, dtype: torch.dtype, device: torch.device) -> "LazyMask":
        build, pattern = self.build, self.fa_pattern
        layout = self.fa_layout if device == self.device else layouts.arrange(pattern, device)
        return LazyMask(
            self.shape, dtype, device, lambda: build().to(device, dtype), pattern, layout
        )

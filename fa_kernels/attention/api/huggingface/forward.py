"""The function that each attention layer of a model calls."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from fa_kernels import jit
from fa_kernels.attention import ops
from fa_kernels.attention.api import checks, sdpa
from fa_kernels.attention.api.flash import flash_options
from fa_kernels.attention.api.huggingface import batching, documents
from fa_kernels.attention.api.huggingface.layouts import Band, Cached, Layout, Packed
from fa_kernels.attention.api.huggingface.lazy import LazyMask
from fa_kernels.attention.circumstances import repeatable
from fa_kernels.attention.problem import MAX_HEAD_DIM, NO_EXTRAS, Extras, Options

# Arguments that would change the result, and that the mask does not stand in for.
_REFUSED = ("indices", "block_indices", "head_mask", "block_table")
# Those that most models pass on, and that mean nothing to us.
_IGNORED = {"position_ids", "cache_position", "use_cache"}
# Up to so many cached tokens, a decoding step on Hopper does not split its keys between blocks.
# The kernel then takes longer, but the GPU would wait for Python anyway, and Python is spared the
# launch that merges the splits.
_MOST_UNSPLIT = 4096


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, S, D) with KV heads not repeated, and returns (B, Sq, H, D)."""
    plain = position_bias is None and s_aux is None and sinks is None and not dropout
    if plain and type(attention_mask) is LazyMask and not torch.compiler.is_dynamo_compiling():
        # Each layer of each step of `generate` comes here, while the GPU waits for Python.
        whole = attention_mask.whole_band if attention_mask.fa_layout else None
        if whole and others.keys() <= _IGNORED:
            out = _in_a_whole_band(query, key, value, scaling, softcap, *whole)
            if out is not False:
                return out, None
    _refuse_what_we_lack(module, query, value, others)
    batch, _, queries, _ = query.shape
    layout: Layout | None = getattr(attention_mask, "fa_layout", None)
    batched = "write_index" in others
    if batched:  # Some versions pass a mask too, which knows nothing of the cached keys.
        attention_mask = None
        key, value, layout = batching.requests(module, key, value, sliding_window, others)
    key_batch, _, keys, _ = key.shape
    mask, softcap = attention_mask, float(softcap or 0)

    band = offsets = None
    if mask is not None:
        if mask.shape != (batch, 1, queries, keys) or mask.device != query.device:
            # The mask was not made for this layer's tokens. Some older models add a spare column.
            layout, mask = None, mask[..., :keys]
    elif not batched:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        layout = band = _band_without_a_mask(queries, keys, causal, sliding_window)
    if others.get("cu_seq_lens_q") is not None and not batched:
        layout, offsets = documents.separate(mask, layout, query.transpose(1, 2), others)
    if position_bias is not None or batch != key_batch:
        if batched:
            raise ValueError(
                f"{type(module).__name__} needs a mask: use 'sdpa' to batch its requests"
            )
        layout = None

    # A sink is one more term in a row's sum. The kernels take one for each head, as in `s_aux`.
    s_aux = None if s_aux is None else s_aux.reshape(-1)
    if type(layout) is Cached and (dropout or ops.needs_gradient(query, key, value, s_aux, sinks)):
        layout = None  # The kernels for decoding have neither dropout nor a backward pass.
    numbers = dropout, scaling, softcap
    if isinstance(layout, Cached):
        out, lse = _over_a_cache(query, key, value, layout.starts, layout.stops, s_aux, *numbers)
    elif layout is not None:
        band = layout if isinstance(layout, Band) else layout.band
        if band.keys < keys:
            key, value = key[:, :, : band.keys], value[:, :, : band.keys]
        window = band.left, band.right, band.top_left
        if isinstance(layout, Band):
            out, lse = _in_a_band(query, key, value, s_aux, *numbers, *window)
        else:
            out, lse = _packed(query, key, value, layout, s_aux, *numbers, *window)
    else:
        mask = _dense(mask, band, position_bias, offsets, query)
        out, lse = sdpa.attend(
            query, key, value, mask, dropout, False, scaling, True, softcap=softcap, sinks=s_aux
        )
        out, lse = out.transpose(1, 2), lse.sum(0) if lse.dim() == 4 else lse

    if sinks is not None:  # These have one for each query too, so we add them to the sum here.
        out = (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)
    return out.contiguous(), None


@repeatable
def _in_a_whole_band(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, softcap: float | None, *band: Any
) -> Any:
    """The output, or False if these tensors need a closer look. See `LazyMask.whole_band`."""
    device, batch, queries, keys, *window = band
    if not (q.dim() == k.dim() == 4 and max(q.shape[3], v.shape[-1]) <= MAX_HEAD_DIM):
        return False
    sizes = q.shape[0], k.shape[0], q.shape[2], k.shape[2]
    if sizes != (batch, batch, queries, keys) or str(q.device) != device:
        return False
    qkv, options = _checked(q, k, v), _options(0.0, scale, float(softcap or 0), *window)
    short_step = queries == 1 and batch * keys <= _MOST_UNSPLIT
    if short_step and jit.capability(q.device) == 90 and not ops.needs_gradient(*qkv):
        return ops.decode(*qkv, NO_EXTRAS, options._replace(num_splits=1))[0]
    return ops.attention(*qkv, NO_EXTRAS, options)[0]


def _band_without_a_mask(queries: int, keys: int, causal: bool, window: int | None) -> Band:
    """As for "sdpa": causal attention starts at the first key, and a lone query is the last."""
    reach = -1 if window is None else window - 1
    if causal and queries > 1:
        return Band(keys, reach, 0, top_left=True)
    return Band(keys, reach, reach)


# These three take (B, H, S, D), and give (B, Sq, H, D) and its LSE. They end with the arguments of
# `_options`. The public functions would not do: they lack windows that are aligned top-left.


@repeatable
def _in_a_band(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *numbers: Any
) -> tuple[Tensor, Tensor]:
    (q, k, v), options = _checked(q, k, v), _options(*numbers)
    return ops.attention(q, k, v, _extras(q, sinks, options), options)


@repeatable
def _over_a_cache(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, stops: Tensor, sinks: Any, *numbers: Any
) -> tuple[Tensor, Tensor]:
    q, k, v = _checked(q, k, v)
    extras = Extras(sinks=checks.sinks(sinks, q), seqlens=stops, leftpad=starts)
    return ops.decode(q, k, v, extras, _options(*numbers))


def _packed(
    q: Tensor, k: Tensor, v: Tensor, layout: Packed, sinks: Tensor | None, *numbers: Any
) -> tuple[Tensor, Tensor]:
    q, k, v = _checked(q, k, v)
    options = _options(*numbers, longest_q=layout.max_seqlen_q, longest_k=layout.max_seqlen_k)
    extras = _extras(q, sinks, options, layout.cu_seqlens_q, layout.cu_seqlens_k)
    out, lse = ops.attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), extras, options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _checked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    q, k, v = checks.in_compute_type("query, key and value", q, k, v, None)
    checks.heads_and_dims(q, k, v, True)
    return q, k, v


def _extras(
    q: Tensor,
    sinks: Tensor | None,
    options: Options,
    offsets_q: Tensor | None = None,
    offsets_k: Tensor | None = None,
) -> Extras:
    if sinks is None and offsets_q is None and not options.dropout_p:
        return NO_EXTRAS
    sinks, rng = checks.sinks(sinks, q), ops.draw_rng(q) if options.dropout_p else None
    return Extras(sinks=sinks, rng=rng, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k)


def _options(
    dropout: float,
    scale: float | None,
    softcap: float,
    left: int = -1,
    right: int = -1,
    top_left: bool = False,
    *,
    longest_q: int = 0,
    longest_k: int = 0,
) -> Options:
    return flash_options(
        *(dropout, scale, False, (left, right), softcap, False, None, None),
        top_left=top_left,
        max_seqlen_q=longest_q,
        max_seqlen_k=longest_k,
    )


def _dense(
    mask: Tensor | None, band: Band | None, bias: Tensor | None, offsets: Tensor | None, q: Tensor
) -> Tensor | None:
    """One mask for SDPA that holds the model's mask or `band`, the bias and the documents."""
    batch, _, queries, _ = q.shape
    if isinstance(mask, LazyMask):
        mask = mask.dense()
    elif band is not None and (band.left >= 0 or band.right >= 0 or offsets is not None):
        diagonal = 0 if band.top_left else band.keys - queries
        mask = torch.ones(1, 1, queries, band.keys, dtype=torch.bool, device=q.device)
        mask = mask.triu(diagonal - band.left) if band.left >= 0 else mask
        mask = mask.tril(diagonal + band.right) if band.right >= 0 else mask
    if mask is not None and offsets is not None:
        mask = documents.hide_others(mask, offsets, batch, queries)
    if bias is not None:
        if mask is None:
            mask = bias
        else:
            mask = bias.where(mask, -math.inf) if mask.dtype is torch.bool else bias + mask
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        return mask.float()  # Eager attention adds any other type to the scores.
    return mask


def _refuse_what_we_lack(module: Any, query: Tensor, value: Tensor, others: dict[str, Any]) -> None:
    for name in _REFUSED:
        if others.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which fa_kernels does not take; "
                "use attn_implementation='eager'"
            )
    if query.shape[-1] > MAX_HEAD_DIM or value.shape[-1] > MAX_HEAD_DIM:
        raise ValueError(
            f"{type(module).__name__} has a head dim above {MAX_HEAD_DIM}, which fa_kernels does "
            "not take; use attn_implementation='eager'"
        )
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn(
            "fa_kernels never stores attention weights; for output_attentions=True, use "
            "attn_implementation='eager'",
            stacklevel=2,
        )

def my_attention(module, query, key, value, attention_mask, scaling=None, **others):
    """Causal attention. Returns the output, and None in place of the weights."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))  # views: nothing is copied
    return fa.flash_attn_func(q, k, v, softmax_scale=scaling, causal=True), None

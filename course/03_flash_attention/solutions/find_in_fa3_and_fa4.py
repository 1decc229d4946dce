in_fa3_and_fa4 = {
    "FA3: the function in which a warpgroup waits for its turn": "warp_scheduler_barrier_sync",
    "FA3: the method of Softmax that is our observe": "max_get_scale",
    "FA4: the field of SoftmaxSm100 that is our kLag": "rescale_threshold",
    "FA4: the argument of flash_attn_func that is our CUSTOM_MASK": "mask_mod",
}

def speed_limit(flops, nbytes, peak_flops, bandwidth):
    """(the least time in seconds, "memory" or "compute")"""
    computing, moving = flops / peak_flops, nbytes / bandwidth
    return max(computing, moving), "compute" if computing > moving else "memory"

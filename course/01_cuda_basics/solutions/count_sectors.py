def count_sectors(addresses):
    """How many sectors does a warp's request for these byte addresses move?"""
    return len({address // 32 for address in addresses})

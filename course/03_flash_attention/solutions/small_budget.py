# Keep what saves wavefronts, and give up the second stage, which only hides waiting.
macros = {"BLOCK_M": 128, "BLOCK_N": 64, "WARPS": 4, "STAGES": 1, "Q_IN_REGISTERS": 1}

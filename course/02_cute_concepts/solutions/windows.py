def windows(signal, taps):
    """The (len(signal), taps) matrix whose row i is signal[i], signal[i - 1], ..."""
    return gemm.Layout("j <= i ? signal[i - j] : 0", (len(signal), taps), signal=signal)

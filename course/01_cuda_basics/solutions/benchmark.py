import statistics


def benchmark(run, gpu):
    """The seconds that one call of run() takes on the GPU."""
    run()  # Warm up.
    times = []
    for _ in range(20):
        gpu.flush_cache()
        gpu.synchronize()  # The flush must not be timed.
        start = gpu.clock()
        run()
        gpu.synchronize()  # The kernel must be.
        times.append(gpu.clock() - start)
    return statistics.median(times)

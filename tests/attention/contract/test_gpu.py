"""The hard cases that exist only on a GPU: streams, graphs, grid limits and 64-bit offsets."""

import gc

import pytest
import torch
from filelock import FileLock

import fa_kernels as fa
from tests.attention.contract.targets import Target, every_kernel, general_kernels, leaves

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _really_on_the_gpu(request):
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    if target and target.device.type != "cuda":
        pytest.skip(f"this GPU cannot run {target.kernel}")


@pytest.fixture
def reserve(tmp_path_factory):
    """Call it with the GiB needed. Large tests take turns, also across pytest-xdist's workers."""

    def check(gib):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gib << 30:
            pytest.skip(f"needs {gib} GiB of free GPU memory")

    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock"):
        yield check
        torch.cuda.empty_cache()


def normal(target, *shape):
    return torch.randn(shape, dtype=target.dtype, device=target.device)


def forward_and_backward(function, tensors):
    *inputs, dout = tensors
    inputs = leaves(*inputs)
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, dout)


def judge(tensors, results, pick=lambda x: x, **options):
    (q, k, v, dout), (out, *grads) = map(pick, tensors), map(pick, results)
    fa.check_accuracy(out, q, k, v, dout=dout, grads=grads, **options)


@every_kernel
def test_80_000_packed_sequences(target, reserve):
    reserve(6)
    tensors = normal(target, 4, 80_000 * 16, 1, 64)
    cu = torch.arange(0, 80_001 * 16, 16, dtype=torch.int32, device=target.device)
    results = forward_and_backward(
        lambda *x: fa.flash_attn_varlen_func(*x, cu, cu, 16, 16, causal=True, kernel=target.kernel),
        tensors,
    )
    for some in (slice(None, None, 97), slice(-100, None)):
        judge(tensors, results, lambda x, some=some: x.view(-1, 16, 1, 64)[some], causal=True)


@every_kernel
@pytest.mark.parametrize(("batch", "heads"), [(1, 65_536), (70_000, 1)])
def test_more_heads_or_sequences_than_a_grid_dimension(target, reserve, batch, heads):
    reserve(6)
    tensors = normal(target, 4, batch, 4, heads, 64)
    results = forward_and_backward(lambda *x: fa.flash_attn_func(*x, kernel=target.kernel), tensors)
    judge(tensors, results)


@general_kernels
@pytest.mark.parametrize(("batch", "heads"), [(1, 65_536), (70_000, 1)])
def test_decoding_past_the_grid_limits(target, reserve, batch, heads):
    reserve(6)
    (k, v), q = normal(target, 2, batch, 4, heads, 64), normal(target, batch, 1, heads, 64)
    out = fa.flash_attn_with_kvcache(q, k, v, q, -q, cache_seqlens=3, kernel=target.kernel)
    assert torch.equal(v[:, 3:], -q)
    fa.check_accuracy(out, q, k, v)


@general_kernels
def test_a_cache_with_a_batch_stride_of_2_to_the_30(target, reserve):
    reserve(2 + 3 * target.dtype.itemsize)
    memory = torch.zeros(2**31 + 2**20, dtype=target.dtype, device=target.device)
    k, v = memory.as_strided((2, 3, 64, 2, 64), (2**19, 2**30, 128, 64, 1))
    q = normal(target, 3, 1, 2, 64).abs() + 1
    out = fa.flash_attn_with_kvcache(q, k, v, q, -q, cache_seqlens=5, kernel=target.kernel)
    assert torch.equal(k[:, 5:6], q)
    assert torch.equal(v[:, 5:6], -q)
    assert sum(int(part.count_nonzero()) for part in memory.split(2**26)) == 2 * q.numel()
    fa.check_accuracy(out, q, k[:, :6], v[:, :6])


@every_kernel
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_inputs_that_span_more_than_2_to_the_31_elements(target, reserve, dim):
    reserve(2 + 3 * target.dtype.itemsize)
    memory = torch.empty(2**31 + 2**20, dtype=target.dtype, device=target.device)
    strides = [576, 192, 64, 1]
    strides[dim] = 2**30
    tensors = memory.as_strided((4, 3, 3, 3, 64), (2**16, *strides))
    target.flash(*tensors.copy_(normal(target, *tensors.shape)))


@general_kernels
def test_a_mask_of_more_than_2_to_the_32_entries(target, reserve):
    reserve(8)
    size = 73_728
    mask = torch.zeros(size, size, dtype=torch.bool, device=target.device)
    mask[-64:] = torch.rand(64, size, device=target.device) < 0.01
    tensors = normal(target, 4, 1, size, 1, 64)

    def attend(*inputs):
        q, k, v = (x.transpose(1, 2) for x in inputs)
        return fa.scaled_dot_product_attention(q, k, v, mask, kernel=target.kernel).transpose(1, 2)

    (q, k, v, dout), (out, dq, dk, dv) = tensors, forward_and_backward(attend, tensors)
    assert not out[:, :-64].any()
    out, q, dout, dq = (x[:, -64:] for x in (out, q, dout, dq))
    fa.check_accuracy(out, q, k, v, dout=dout, grads=(dq, dk, dv), attn_mask=mask[-64:])


@every_kernel
def test_backward_whose_padded_scratch_passes_2_to_the_31(target, reserve):
    reserve(12)
    tensors = normal(target, 4, 8300, 1, 16, 128)
    tensors = [tensors[0], *normal(target, 2, 8300, 3, 16, 128), tensors[3]]
    results = forward_and_backward(lambda *x: fa.flash_attn_func(*x, kernel=target.kernel), tensors)
    judge(tensors, results, lambda x: x[-200:])


@every_kernel
def test_work_is_ordered_on_the_current_stream(target):
    final = normal(target, 4, 2, 200, 2, 64)

    def attend(*x):
        return fa.flash_attn_func(*x, kernel=target.kernel)

    forward_and_backward(attend, final)  # so that no build gives the side stream time to finish
    tensors = torch.zeros_like(final)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        results = [x.clone() for x in forward_and_backward(attend, tensors.copy_(final))]
    torch.cuda.synchronize()
    judge(final, results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    tensors = normal(Target(None), 4, 2, 200, 2, 64).to("cuda:1")
    judge(tensors, forward_and_backward(fa.flash_attn_func, tensors))
    assert torch.cuda.current_device() == 0


def captured(step):
    """A CUDA graph of `step`, and its results. Capture fails on any synchronisation."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@general_kernels
def test_each_replay_draws_a_new_dropout_mask_which_backward_reuses(target):
    tensors, probs = normal(target, 4, 1, 100, 2, 64), []

    def attend(*x):
        out, _, p = fa.flash_attn_func(*x, 0.3, return_attn_probs=True, kernel=target.kernel)
        probs[:] = [p]
        return out

    graph, results = captured(lambda: forward_and_backward(attend, tensors))
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(~probs[0].signbit())
        judge(tensors, results, dropout_p=0.3, dropout_mask=masks[-1])
    assert not torch.equal(*masks)


@every_kernel
def test_a_graph_replays_with_other_offsets(target):
    tensors, cu = normal(target, 4, 300, 2, 64), target.ints([0, 100, 200, 300])

    def attend(*x):
        longest = cu.diff().max()
        return fa.flash_attn_varlen_func(*x, cu, cu, longest, longest, kernel=target.kernel)

    graph, results = captured(lambda: forward_and_backward(attend, tensors))
    cu.copy_(target.ints([0, 3, 280, 290]))
    graph.replay()
    judge(tensors, results, cu_seqlens_q=cu, cu_seqlens_k=cu)


@general_kernels
def test_a_graph_of_one_decoding_step_generates(target):
    (k, v), q = normal(target, 2, 1, 600, 2, 64), normal(target, 1, 1, 2, 64)
    lengths = target.ints([0])
    graph, out = captured(
        lambda: fa.flash_attn_with_kvcache(
            q, k, v, q, q, cache_seqlens=lengths, kernel=target.kernel
        )
    )
    for length in (1, 300, 599):
        lengths.fill_(length)
        q.normal_()
        graph.replay()
        assert torch.equal(k[:, length], q[:, 0])
        fa.check_accuracy(out, q, k[:, : length + 1], v[:, : length + 1])


@every_kernel
def test_memory_grows_linearly(target):
    # Both outlive the measuring. Autograd's thread may let go of a call's inputs a little late.
    short, long = (normal(target, 4, 1, seqlen, 1, 64) for seqlen in (8192, 32_768))

    def peak(tensors):
        gc.collect()  # or an earlier test's tensors may be freed while this one measures
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forward_and_backward(lambda *x: fa.flash_attn_func(*x, kernel=target.kernel), tensors)
        return torch.cuda.max_memory_allocated() - before

    assert 4.4 * peak(short) >= peak(long) > 0


def recurring_calls(target):
    """Functions of (q, k, v, dout), each (2, 150, 4, 64), that return tuples of results."""
    cu, lengths = target.ints([2, 30, 140]), target.ints([7, 140])
    named = {"causal": True, "kernel": target.kernel}

    def flash(q, k, v):
        return fa.flash_attn_func(q, k, v, **named)

    def packed(q, k, v):
        return fa.flash_attn_varlen_func(q[0], k[0], v[0], cu, cu, 110, 110, **named)[None]

    def sdpa(*inputs):
        heads_first = (x.transpose(1, 2) for x in inputs)
        return fa.scaled_dot_product_attention(*heads_first, kernel=target.kernel)

    def decode(q, k, v, new):
        out = fa.flash_attn_with_kvcache(
            q[:, :1], k, v, *new[:, :2].split(1, 1), None, None, lengths
        )
        assert k._version
        return out, k, v

    return {
        "forward": lambda *x: (flash(*x[:3]), packed(*x[:3]), sdpa(*x[:3])),
        "backward": lambda *x: forward_and_backward(flash, x),
        "packed backward": lambda *x: forward_and_backward(packed, (*x[:3], x[3][:1])),
        "decode": decode,
    }


@every_kernel
@pytest.mark.parametrize("kind", ["forward", "backward", "packed backward", "decode"])
def test_a_plan_written_on_other_tensors_launches_as_the_emulator_does(target, kind):
    call = recurring_calls(target)[kind]
    tensors = normal(target, 4, 2, 150, 4, 64)
    call(*[normal(target, 2, 170, 4, 64)] * 4)  # one tensor in every role, of another length
    with fa.profile():
        expected = call(*(x.clone() for x in tensors))
    torch.testing.assert_close(call(*(x.clone() for x in tensors)), expected, atol=4e-3, rtol=4e-3)


@every_kernel
def test_a_recurring_call_notices_what_changed(target):
    q, k, v = target.qkv(70, 70)
    misaligned = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    for inputs, options in [
        ((q, k, v), {}),
        ((misaligned, k, v), {}),
        ((q, k.transpose(1, 2).contiguous().transpose(1, 2), v), {}),
        ((q, k, v), {"softmax_scale": 0.3}),
        ((q, k, v), {"softmax_scale": -0.3}),
        ((q, k[:, :50], v[:, :50]), {}),
    ]:
        for _ in range(5):
            target.flash(*inputs, **options)
            out = fa.flash_attn_func(*inputs, kernel=target.kernel, **options)
            fa.check_accuracy(out, *inputs, **options)
            v.normal_()


@pytest.mark.parametrize(
    "mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
)
def test_every_mode_of_torch_compile(mode):
    """With CUDA graphs, torch refuses a call that leaves any tensor behind in their memory."""
    target = Target(None)
    lengths, cache = target.ints([7, 140]), normal(target, 2, 2, 150, 4, 64)

    def step(q, k, v):
        return fa.flash_attn_func(q, k, v, causal=True)

    def decode(q):
        return fa.flash_attn_with_kvcache(q, *cache, cache_seqlens=lengths)

    torch.compiler.reset()
    compiled_step, compiled_decode = (
        torch.compile(function, mode=mode, fullgraph=True) for function in (step, decode)
    )
    for _ in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        tensors = [normal(target, 2, 150, 4, 64) for _ in range(4)]
        judge(tensors, forward_and_backward(compiled_step, tensors), causal=True)
        q = normal(target, 2, 1, 4, 64)
        assert torch.equal(compiled_decode(q), decode(q))


def test_a_tensor_left_on_the_host_is_refused():
    q, cu = normal(Target(None), 4, 2, 64), torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match="one device"):
        fa.flash_attn_func(q[None], q[None].cpu(), q[None])
    with pytest.raises(ValueError, match="cu_seqlens_q is on cpu"):
        fa.flash_attn_varlen_func(q, q, q, cu, cu, 4, 4)

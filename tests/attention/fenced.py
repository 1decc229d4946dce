"""Runs one kernel family on tensors that touch unmapped memory, where any stray access is fatal."""

import sys
from types import SimpleNamespace

import torch
from cuda.bindings import driver

import fa_kernels as fa

PAGE = 2 << 20


def checked(result):
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def fenced(x, side):
    """A copy of `x` at the start or the end of a page, whose neighbours are not mapped."""
    properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
    page = int(checked(driver.cuMemAddressReserve(3 * PAGE, 0, 0, 0))) + PAGE
    checked(driver.cuMemMap(page, PAGE, 0, checked(driver.cuMemCreate(PAGE, properties, 0)), 0))
    checked(driver.cuMemSetAccess(page, PAGE, [access], 1))
    address = page if side == "start" else page + PAGE - x.nbytes
    interface = {"shape": (x.nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return memory.view(x.dtype).view(x.shape).copy_(x)


def train(side, queries, keys, head_dim, *offsets):
    q, k, v, dout = (
        fenced(torch.randn(*rows, heads, head_dim, dtype=dtype, device="cuda"), side)
        for rows, heads in ((queries, 2), (keys, 1), (keys, 1), (queries, 2))
    )
    inputs, judged = [x.requires_grad_() for x in (q, k, v)], {"causal": True}
    if offsets:
        cu = [torch.tensor(x, dtype=torch.int32, device="cuda") for x in offsets]
        out = fa.flash_attn_varlen_func(*inputs, *cu, *queries, *keys, causal=True, kernel=kernel)
        judged |= {"cu_seqlens_q": cu[0], "cu_seqlens_k": cu[1]}
    else:
        out = fa.flash_attn_func(*inputs, causal=True, kernel=kernel)
    grads = torch.autograd.grad(out, inputs, dout)
    fa.check_accuracy(out, *inputs, dout=dout, grads=grads, **judged)
    print("passed", side, queries, keys, head_dim, flush=True)


kernel = sys.argv[1]
dtype = torch.float32 if kernel == "tiled" else torch.float16
for side in ("end", "start"):
    for head_dim in (64, 128, 200) if kernel == "sm90" else (64, 128):
        train(side, (2, 150), (2, 3), head_dim)
        train(side, (256,), (3,), head_dim, [0, 76, 110, 256], [0, 1, 1, 3])
        train(side, (3,), (256,), head_dim, [0, 1, 3, 3], [0, 76, 256, 256])
print("all launched")

"""Bad input is refused, with the cause, before anything is compiled."""

import pytest
import torch

import fa_kernels as fa
from fa_kernels import gemm
from fa_kernels.gemm import Layout, Params, contract, matmul

H, F = torch.ones(8, 8).half(), torch.ones(8, 8)
BATCH = torch.ones(3, 8, 8).half()
HUGE = Layout("1", (2**30 + 1, 8), dtype=torch.float16)

REFUSED = {
    r"\(8, 8\) by \(4, 8\)": lambda: matmul(H, H[:4]),
    "batch dimensions that broadcast": lambda: matmul(BATCH, BATCH[:2]),
    r"v\[None, :\]": lambda: matmul(H[0], H),
    "b is torch.float32": lambda: matmul(H, F),
    "not torch.int32": lambda: matmul(H.int(), H.int()),
    "must be a tensor, not ndarray": lambda: matmul(H.numpy(), H),
    "dense": lambda: matmul(F.to_sparse(), F),
    "on meta": lambda: matmul(H, H.to("meta")),
    "requires a gradient": lambda: matmul(H, H.clone().requires_grad_()),
    "does not broadcast": lambda: matmul(H, H, BATCH),
    "out must have the shape": lambda: matmul(H, H, out=BATCH),
    "out overlaps b": lambda: matmul(H.clone(), H, out=H.T),
    "out overlaps c": lambda: matmul(H, H, F.T, out=F),
    "expanded": lambda: matmul(H, H, out=F[0].expand(8, 8)),
    "out_dtype must be": lambda: matmul(H, H, out_dtype=torch.int8),
    "but b real": lambda: matmul(gemm.Dual(H, H), H),
    "both parts of a": lambda: matmul(gemm.Dual(H, H.T), gemm.Dual(H, H)),
    "mode must be": lambda: matmul(F, F, mode="fast"),
    "real float32": lambda: matmul(H, H, mode="corrected"),
    "takes no c": lambda: matmul(F, F, epilogue="x + 1", mode="corrected"),
    "not on 'wgmma'": lambda: matmul(F, F, mode="corrected_tf32", operator="wgmma"),
    "mode='corrected' for float32": lambda: matmul(F, F, operator="mma"),
    "operator is one of": lambda: matmul(H, H, operator="tensor"),
    "needs 'fma'": lambda: gemm.Operator("mma", update="sum"),
    "two parts": lambda: matmul(H, H, operator=gemm.Operator(products="mac(0, 0, 0, 1);")),
    "must be a gemm.Params": lambda: matmul(H, H, params=(64, 64, 64)),
    "tile must be 3": lambda: Params((64, 64)),
    "stages must be": lambda: Params(stages=1),
    "multiple of 64": lambda: matmul(H, H, params=Params((48, 64, 64))),
    "registers of sums": lambda: matmul(H, H, params=Params((256, 256, 64))),
    "bytes of shared memory": lambda: matmul(H, H, params=Params((128, 128, 256), stages=4)),
    "WGMMA needs": lambda: matmul(H, H, operator="wgmma", params=Params((64, 64, 32))),
    "through TMA": lambda: matmul(H, H, params=Params(cluster=2)),
    "padded": lambda: matmul(H, H, operator="wmma", params=Params(tma=True)),
    "bias has 4 values": lambda: matmul(H, H, epilogue=gemm.bias(H[0, :4])),
    "but no c": lambda: matmul(H, H, transforms=gemm.Transforms(c="x")),
    "as a string": lambda: gemm.Transforms(d=torch.relu),
    "cannot be called 'i'": lambda: gemm.Epilogue("x", i=1),
    r"v\.contiguous": lambda: gemm.Epilogue("x", v=H[:, 0]),
    "needs a dtype": lambda: Layout("i + j", (8, 8)),
    "cannot have a band": lambda: matmul(H, H, out=gemm.diagonal(H[0].clone())),
    r"at most 2\*\*30": lambda: matmul(HUGE, H, out=Layout("p[0]", HUGE.shape, p=F)),
    "must look like": lambda: contract("ij,jk", H, H),
    "index 'i' must appear": lambda: contract("ij,jk->k", H, H),
    "size 8 in a, but 4 in b": lambda: contract("ij,jk->ik", H, H[:4]),
    "does not index": lambda: contract("ij,jk->ik", BATCH, H),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message, monkeypatch):
    monkeypatch.setattr(fa.jit, "compile", lambda *args, **kwargs: pytest.fail("it compiled"))
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_a_gpu_without_the_instruction_is_named(monkeypatch):
    monkeypatch.setattr(fa.jit, "capability", lambda device: 75)
    with pytest.raises(ValueError, match="sm_75 GPU has no 'mma'"):
        matmul(H.bfloat16(), H.bfloat16(), operator="mma")

import pytest
import torch

import fa_kernels as fa


@pytest.fixture(scope="session")
def where():
    """The device for an instruction: the GPU if it has it, else the emulator."""
    return lambda instruction: fa.device(needs="sm90" if instruction == "wgmma" else "sm80")


@pytest.fixture(scope="session")
def whole():
    """Makes tensors of small whole numbers, whose products and sums are exact in FP32."""

    def make(*shape, device, dtype=torch.float16):
        return torch.randint(-4, 5, shape).to(device, dtype)

    return make


@pytest.fixture(scope="session")
def exactly():
    """Asserts that a result is the float64 one, rounded once."""

    def check(got, want):
        torch.testing.assert_close(got.cpu(), want.cpu().to(got.dtype), rtol=0, atol=0)

    return check

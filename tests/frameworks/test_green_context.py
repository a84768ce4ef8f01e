"""A product must run in PyTorch's current context, and must not depend on one that is gone."""

import subprocess
import sys

import pytest
import torch

# In a process of its own, so that it decides where the first call is made.
PROGRAM = """
import sys, torch, wavesmith

a, b, out = (torch.ones(256, 256, device="cuda", dtype=torch.bfloat16) for _ in range(3))
torch.cuda._sleep(1)  # Loading a kernel waits for the GPU, so load it now.

def multiply_behind_a_slow_write():
    for value in (2, 3, 4):
        torch.cuda._sleep(100_000_000)
        a.fill_(value)
        wavesmith.gemm(a, b, out=out)
        assert out[0, 0].item() == 256 * value
        torch.cuda.synchronize()

if sys.argv[1] == "before":
    wavesmith.gemm(a, b, out=out)
torch.cuda.synchronize()
green = torch.cuda.green_contexts.GreenContext.create(32, 0)
green.set_context()
multiply_behind_a_slow_write()
green.pop_context()
del green
multiply_behind_a_slow_write()
"""


@pytest.mark.parametrize("first_call", ["before", "inside"])
def test_a_cuda_green_context_orders_our_work_with_pytorchs(cuda, first_call):
    if not getattr(getattr(torch.cuda, "green_contexts", None), "SUPPORTED", False):
        pytest.skip("this PyTorch has no green contexts")
    subprocess.run([sys.executable, "-c", PROGRAM, first_call], check=True, timeout=120)

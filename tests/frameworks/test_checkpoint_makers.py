"""Each format against its makers' own code. A test is skipped without its package.

pip install --no-deps --no-build-isolation autoawq gptqmodel gpt-oss
"""

import ast
import importlib.util
import math
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from wavesmith import ops

N, K = 32, 128


def definitions_from(package, file, names, **globals):
    """Importing these packages would need dozens of others, so only the named definitions are run."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"needs {package}")
    path = Path(spec.origin).parent / file
    found = {getattr(node, "name", None): node for node in ast.walk(ast.parse(path.read_text()))}
    for name in names:
        exec(compile(ast.Module([found[name]], []), path, "exec"), globals)
    return [globals[name] for name in names]


def quantized_layer(bits, g_idx):
    """A layer whose weights lie on the grid, with its scales and zero points as [N, groups]."""
    scales = 2.0 ** torch.randint(-8, -4, (N, int(g_idx.max()) + 1))
    zeros = torch.randint(0, 2**bits, scales.shape).float()
    zeros[0] = 0
    linear = nn.Linear(K, N, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randint(0, 2**bits, (N, K)) - zeros[:, g_idx]) * scales[:, g_idx])
    return linear, scales, zeros


def assert_holds(format, tensors, weight):
    x = torch.randint(-2, 3, (4, K)).bfloat16()
    packed = ops.pack_weights(format, tensors, device="sim:sm_90a")
    assert torch.equal(ops.quantized_linear(x, packed, out_dtype="f32"), x.float() @ weight.float().T)


def test_autoawq():
    names = {"torch": torch, "nn": nn, "get_best_device": lambda: "cpu"}
    (layer,) = definitions_from("awq", "modules/linear/gemm.py", ["WQLinear_GEMM"], **names)
    linear, scales, zeros = quantized_layer(4, torch.arange(K) // 64)
    tensors = layer.from_linear(linear, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T).state_dict()
    assert_holds("awq", tensors, linear.weight)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
def test_gptqmodel(format, bits):
    names = {"t": torch, "torch": torch, "nn": nn, "np": np, "math": math, "transformers": transformers}
    names |= {"_ConvNd": nn.Conv1d, "THREADPOOLCTL": MagicMock(), "log": MagicMock()}
    names |= {"BaseQuantLinear": nn.Module, "QuantizeConfig": object}
    (pack,) = definitions_from("gptqmodel", "nn_modules/qlinear/__init__.py", ["pack_original"], **names)
    (to_v1,) = definitions_from(
        "gptqmodel", "utils/model.py", ["convert_gptq_v2_to_v1_format_module"], **names
    )
    layer = nn.Module()
    vars(layer).update(
        bits=bits, maxq=2**bits - 1, pack_factor=32 // bits, planar=False, qzero_format=MagicMock()
    )
    vars(layer).update(pack_dtype_bits=32, pack_np_math_dtype=np.uint32, pack_np_dtype=np.int32)
    g_idx = (torch.randperm(K) // 32).int()
    linear, scales, zeros = quantized_layer(bits, g_idx)
    pack(layer, linear, scales, zeros, g_idx)
    if format == "gptq":
        to_v1(layer, MagicMock(pack_dtype=torch.int32))
    assert_holds(format, layer.state_dict(), linear.weight)


@pytest.mark.parametrize(("bits", "group", "is_symmetric"), [(4, 32, True), (4, 0, False), (8, 64, False)])
def test_compressed_tensors(bits, group, is_symmetric):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    arguments = quantization.QuantizationArgs(num_bits=bits, symmetric=is_symmetric, **grouping)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)

    def compressed(weight, scales, zeros):
        tensors = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros.to(torch.int8)}
        return PackedQuantizationCompressor.compress(tensors, scheme)

    linear, scales, zeros = quantized_layer(bits, torch.arange(K) // (group or K))
    tensors = compressed(linear.weight, scales, (zeros - 2 ** (bits - 1)) * (not is_symmetric))
    assert_holds(
        "compressed-tensors", tensors, PackedQuantizationCompressor.decompress(tensors, scheme)["weight"]
    )

    # Our quantiser chooses their scales and zero points too.
    weight = torch.randn(N, K)
    theirs = compressed(
        weight, *calculate_qparams(*weight.unflatten(1, (-1, group or K)).aminmax(dim=-1), arguments)
    )
    ours = ops.quantize_weights(
        weight, f"int{bits}", group_size=group, zero_points=not is_symmetric, device="sim:gfx942"
    )
    assert ours.keys() == theirs.keys()
    for name in ours.keys() - {"weight_packed"}:
        assert torch.equal(torch.as_tensor(ours[name]), theirs[name]), name
    assert torch.equal(ours["weight_packed"], theirs["weight_packed"])


def test_gpt_oss(tmp_path):
    weights = pytest.importorskip("gpt_oss.torch.weights")
    from safetensors.torch import save_file

    blocks, scales = torch.randint(0, 256, (N, K // 32, 16)), torch.randint(122, 128, (N, K // 32))
    tensors = {
        "block.0.mlp.mlp1_weight.blocks": blocks.byte(),
        "block.0.mlp.mlp1_weight.scales": scales.byte(),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    weight = weights.Checkpoint(str(tmp_path), torch.device("cpu")).get("block.0.mlp.mlp1_weight")
    assert_holds("mxfp4", tensors, weight)


def test_the_mxfp4_of_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = ops.quantize_weights(torch.randn(1, N, K).bfloat16(), "mxfp4", device="sim:gfx950")
    assert_holds(
        "mxfp4", tensors, convert_moe_packed_tensors(tensors["blocks"], tensors["scales"])[0].T.cpu()
    )

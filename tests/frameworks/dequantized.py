"""The twin of a quantised model: PyTorch's layers, with the weights that the rounded ones stand for."""

import copy

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def rounded(weight, weight_format, group_size=128, zero_points=False):
    """It shares no code with the quantiser. K is the last axis, and the result is in float32."""
    size = 32 if weight_format == "mxfp4" else group_size or weight.shape[-1]
    groups = torch.nn.functional.pad(weight.float(), (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    if weight_format == "mxfp4":
        scale = torch.exp2(torch.log2(torch.maximum(-low, high) / 6).ceil().clamp(min=-126))
        values = torch.tensor(E2M1[::2] + E2M1[1::2], device=weight.device)  # Ties go to an even code.
        result = values[((groups / scale).abs()[..., None] - values).abs().argmin(-1)] * groups.sign() * scale
    else:
        top = 15 if weight_format == "int4" else 255
        span = high - low if zero_points else 2 * torch.maximum(-low, high)
        scale = (span / torch.full_like(span, top)).clamp(min=2**-126).to(weight.dtype).float()
        zero = (-low / scale).round().clamp(max=top) if zero_points else (top + 1) // 2
        result = (((groups / scale).round() + zero).clamp(0, top) - zero) * scale
    return result.flatten(-2)[..., : weight.shape[-1]]


def dequantized_twins(ours, theirs, weight_format, **options):
    """Rounds the weights of `theirs` that `ours` has packed, and gives it in its own type and in float32."""
    exact = copy.deepcopy(theirs).float()
    for name, _ in ours.named_buffers():
        owner, _, buffer = name.rpartition(".")
        if buffer.startswith("packed_"):
            module, name = theirs.get_submodule(owner), name.replace(".packed_", ".")
            is_transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
            weight, twin = (model.get_parameter(name).data for model in (theirs, exact))
            weight, twin = (weight.mT, twin.mT) if is_transposed else (weight, twin)
            weight.copy_(twin.copy_(rounded(weight, weight_format, **options)))
    return theirs, exact

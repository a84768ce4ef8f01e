"""Compares a convolution and its gradients with PyTorch's, and runs ResNet-18 on either."""

import torch
from torch.nn import functional


def results_of(function, tensors, keywords=None):
    """The result, and each tensor's gradient for a gradient of the result that every type holds exactly."""
    leaves = [None if one is None else one.detach().requires_grad_() for one in tensors]
    y = function(*leaves, **(keywords or {}))
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu").mul(16).round() / 16
    return y.detach(), *torch.autograd.grad(y, [one for one in leaves if one is not None], dy.to(y))


def assert_as_accurate(ours, theirs, tensors, keywords):
    exact = results_of(theirs, [None if one is None else one.double() for one in tensors], keywords)
    both = [results_of(function, tensors, keywords) for function in (ours, theirs)]
    for found, rival, expected in zip(*both, exact, strict=True):
        assert (found.shape, found.dtype, found.device) == (rival.shape, rival.dtype, rival.device)
        assert (found - expected).norm() <= 2 * (rival - expected).norm(), keywords


def resnet18(weights, x, conv2d):
    """The weights have the names that timm and torchvision give them."""

    def layer(x, convolution, norm, stride=1):
        w = weights[f"{convolution}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(conv2d(x, w, None, stride, w.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{place}" for stage in range(1, 5) for place in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2")
        x = (y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

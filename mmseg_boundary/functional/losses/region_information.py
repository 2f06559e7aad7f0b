"""Region mutual information, with the shapes of `pixel_losses`.

See "Region Mutual Information Loss for Semantic Segmentation" (Zhao et al., 2019).
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .pixel_losses import can_select_values
from .softmax_terms import SoftmaxTerms, find_valid_blocks
from .strips import GRID_STRIDE

_REGION_SIZE = 3  # a region is 3 x 3 grid cells of 4 x 4 pixels
_REGION_AREA = _REGION_SIZE**2
_MAX_OVERLAPPING_GRID_AREA = 96 * 96  # larger grids have enough regions without overlap
_NOISE_VARIANCE = 2.5e-6  # a variance added to every grid cell, which keeps the logarithms finite


def compute_region_information(terms: SoftmaxTerms, labels: Tensor, valid: Tensor) -> Tensor:
    """Return the (N,) mutual information of predicted and true regions, in nats per grid cell.

    The two are modeled as jointly normal. The value is a sum over the classes, to which a class
    that is absent from an image adds zero. `terms` must include the grid.
    """
    if min(labels.shape[1:]) < GRID_STRIDE * _REGION_SIZE:
        return terms.cross_entropy.sum((1, 2)) * 0
    predicted = terms.grid.flatten(0, 1)
    true = _pool_labels(labels, valid, terms.grid).flatten(0, 1)
    if not can_select_values(true):
        return _MutualInformation.apply(predicted, true).view(len(labels), -1).sum(1)
    present = true.sum((1, 2)) > 0
    present[0] = True  # so that there is always a gradient
    information = _MutualInformation.apply(predicted[present], true[present])
    information = true.new_zeros(len(true)).masked_scatter(present, information)
    return information.view(len(labels), -1).sum(1)


def _pool_labels(labels: Tensor, valid: Tensor, predicted: Tensor) -> Tensor:
    """Return the true class fractions per grid cell, omitting 2 x 2 blocks with void."""
    batch_size, num_classes, height, width = predicted.shape
    labels = labels[:, : height * GRID_STRIDE, : width * GRID_STRIDE]
    # Each row of cells is one scatter, into (K + 1, width) sums. The last class collects void.
    columns = torch.arange(width * GRID_STRIDE, device=labels.device) // GRID_STRIDE
    is_void = ~find_valid_blocks(valid).repeat_interleave(2, 2)[:, :, None]
    classes = labels.unflatten(1, (-1, 2)).masked_fill(is_void, num_classes)
    indices = classes.mul_(width).add_(columns).reshape(batch_size, height, -1)
    sums = predicted.new_zeros(batch_size, height, (num_classes + 1) * width)
    sums.scatter_add_(2, indices, predicted.new_full((), GRID_STRIDE**-2).expand(indices.shape))
    return sums.unflatten(2, (-1, width))[:, :, :num_classes].transpose(1, 2)


class _MutualInformation(torch.autograd.Function):
    """The (B,) mutual information of the regions of two (B, h, w) maps.

    The joint covariance is nearly singular, and float32 would not keep it positive definite.
    """

    @staticmethod
    def forward(ctx: Any, predicted: Tensor, true: Tensor) -> Tensor:
        stride = 1 if true[0].numel() <= _MAX_OVERLAPPING_GRID_AREA else _REGION_SIZE
        windows = [
            maps.unfold(1, _REGION_SIZE, stride)
            .unfold(2, _REGION_SIZE, stride)
            .permute(0, 3, 4, 1, 2)
            for maps in (predicted, true)
        ]
        regions = true.new_empty(len(true), 2, *windows[0].shape[1:], dtype=torch.float64)
        regions[:, 0] = windows[0]
        regions[:, 1] = windows[1]
        regions = regions.view(len(true), 2 * _REGION_AREA, -1)
        regions -= regions.mean(2, keepdim=True)
        identity = torch.eye(2 * _REGION_AREA, dtype=regions.dtype, device=regions.device)
        joint = regions @ regions.mT / regions.shape[2] + _NOISE_VARIANCE * identity
        # A Cholesky factor's diagonal has each variable's std, conditioned on the preceding ones.
        factor = torch.linalg.cholesky_ex(joint).L
        true_factor = torch.linalg.cholesky_ex(joint[:, _REGION_AREA:, _REGION_AREA:]).L
        marginal_stds = true_factor.diagonal(dim1=1, dim2=2)
        conditional_stds = factor.diagonal(dim1=1, dim2=2)[:, _REGION_AREA:]
        ctx.save_for_backward(regions, factor, identity)
        ctx.size = predicted.shape[1:]
        ctx.stride = stride
        return (marginal_stds / conditional_stds).log().mean(1).to(predicted.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        regions, factor, identity = ctx.saved_tensors
        # With B the last rows of the factor's inverse, d sum(log conditional_stds) = B^T B / 2.
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        inverse_rows = inverse[:, _REGION_AREA:]
        weights = inverse_rows[:, :, :_REGION_AREA].mT @ inverse_rows
        gradient = (weights @ regions).to(grad_output.dtype).view(1, -1, regions.shape[2])
        gradient = F.fold(gradient, ctx.size, _REGION_SIZE, stride=ctx.stride)[0]
        return gradient * (grad_output[:, None, None] / (-_REGION_AREA * regions.shape[2])), None

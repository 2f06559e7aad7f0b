"""Per-pixel losses.

Shapes: N images, K classes, (H, W) pixels. Logits are (N, K, H, W); labels and `valid` masks are
(N, H, W). Sums are in at least float32, nothing synchronizes with the host, and logits at invalid
pixels, even NaN, affect neither the value nor the gradient. Reductions cover the batches of all
ranks (see `distributed`), except in `compute_accuracy`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..distributed import sum_over_ranks


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing the caller. It is False before torch 2.3."""
    return hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()


def can_select_values(tensor: Tensor) -> bool:
    """Return whether a shape may depend on values, with no host sync and no graph break."""
    return tensor.is_cpu and not is_compiling()


def build_constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `values` on the device of `like`, in at least float32, without waiting for it."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float32 unless its dtype is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def split_labels(labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return `labels` with `ignore_index` replaced by 0, and the mask of the valid pixels."""
    valid = labels != ignore_index
    return labels * valid, valid


def divide_or_zero(total: Tensor, weight: Tensor) -> Tensor:
    """Return `total / weight`. With no weight, `total` is a zero that is still on the graph."""
    return total / torch.where(weight > 0, weight, 1)


def compute_masked_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of `values` over all ranks, or zero if all `weights` are zero."""
    return divide_or_zero(*sum_over_ranks((values * weights).sum(), weights.sum()))


@torch.no_grad()
def compute_accuracy(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """Return the percentage of valid pixels whose label has the largest logit."""
    in_range = labels < logits.shape[1]  # a head with one logit has no second class to predict
    true_class = logits.gather(1, (labels * in_range)[:, None])[:, 0]
    correct = in_range & (true_class == logits.amax(1)) & valid
    return 100 * divide_or_zero(correct.sum(), valid.sum())


def _select_digit(digits: Tensor, included: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the k-th largest of the 16-bit `digits` that are `included`, over all ranks.

    Returns:
        The digit, `k` less the number of larger digits, and the number of equal ones.
    """
    (histogram,) = sum_over_ranks(included.new_zeros(1 << 16).scatter_add_(0, digits, included))
    reaches_k = histogram.flip(0).cumsum(0).flip(0) >= k
    digit = reaches_k.sum() - 1
    equal_count = histogram.gather(0, digit.clamp(min=0)[None])[0]
    return digit, k - (histogram * ~reaches_k).sum(), equal_count


def select_hardest_pixels(losses: Tensor, valid: Tensor, k: Tensor) -> Tensor:
    """Return weights of 1 on the k largest valid losses of all ranks. Ties split the remainder.

    This is a radix selection: a histogram of the upper 16 bits finds the threshold's bucket, and
    one of the lower 16 bits finds it there. `topk` and `kthvalue` would need k on the host.
    """
    # Non-negative floats sort as their bits do. Adding one puts them above the invalid pixels.
    bits = losses.detach().float().abs().view(torch.int32).clamp(max=0x7F800000)
    keys = (bits + 1) * valid
    upper = (keys.flatten() >> 16).long()
    lower = (keys.flatten() & 0xFFFF).long()
    high, remainder, _ = _select_digit(upper, torch.ones_like(keys).flatten(), k.clamp(min=1))
    low, remainder, tie_count = _select_digit(lower, (upper == high).to(keys.dtype), remainder)
    threshold = high << 16 | low
    tie_weight = (remainder.minimum(k) / tie_count.clamp(min=1)).to(losses.dtype)
    return (keys > threshold) + ((keys == threshold) & valid) * tie_weight


def sum_by_class(values: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Sum (N, H, W) `values` by label into (K,), row by row so that float32 does not saturate."""
    if is_compiling():  # a masked sum is fused with the softmax's sums, and a scatter is not
        classes = torch.arange(num_classes, device=labels.device)[:, None]
        return torch.where(labels.flatten() == classes, values.flatten(), 0).sum(1)
    rows = values.flatten(0, -2)
    return rows.new_zeros(len(rows), num_classes).scatter_add(1, labels.flatten(0, -2), rows).sum(0)


def compute_dice_sums(
    true_class: Tensor, predicted: Tensor, labels: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return this rank's (K,) overlaps, predicted areas and labeled areas.

    Args:
        true_class: (N, H, W) probability of each pixel's label.
        predicted: (K,) probability of each class, summed over the valid pixels.
    """
    overlap = sum_by_class(true_class * valid, labels, len(predicted))
    return overlap, predicted, sum_by_class(valid.to(overlap.dtype), labels, len(predicted))


def compute_dice_loss(sums: Sequence[Tensor], weights: Tensor | None = None) -> Tensor:
    """Return 1 - soft Dice, averaged over the classes that occur in the labels.

    Args:
        sums: the result of `compute_dice_sums`, summed over the ranks.
        weights: (K,) factors on the classes' terms.
    """
    overlap, predicted, area = sums
    terms = 1 - 2 * overlap / (predicted + area).clamp(min=1)
    if weights is not None:
        terms = terms * weights
    present = area > 0
    return divide_or_zero((terms * present).sum(), present.sum())


def compute_edge_bce_loss(
    logits: Tensor, edges: Tensor, valid: Tensor, positive_weight: float
) -> Tensor:
    """Return the binary cross-entropy of (N, H, W) edge logits, averaged over valid pixels."""
    if can_select_values(logits):  # few pixels are valid
        indices = valid.flatten().nonzero()[:, 0]
        logits, edges, valid = (tensor.take(indices) for tensor in (logits, edges, valid))
    logits = upcast_to_float32(torch.where(valid, logits, 0))
    on_edge = edges == 1
    losses = F.softplus(torch.where(on_edge, -logits, logits))
    return compute_masked_mean(torch.where(on_edge, losses * positive_weight, losses), valid)

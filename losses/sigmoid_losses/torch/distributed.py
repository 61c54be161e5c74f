"""DTensor: run the loss on each rank's shard, and reduce across ranks as the stock losses do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..definitions.builtin import COUNT
from ..definitions.loss import IGNORE_INDEX, LABELS, LOGITS, WEIGHT
from ..runtime import validation
from ..runtime.request import LABEL_VALUES, Request


def run_on_shards(run: Callable[[Request], Tensor], request: Request) -> Tensor:
    loss, arguments, logits = request.loss, request.arguments, request.arguments[LOGITS]
    reduction = validation.parse_choice("reduction", request.reduction, validation.REDUCTIONS)
    mesh, is_dense = logits.device_mesh, request.encoding == "dense"
    # A rank needs complete rows, and with index labels every axis from the class axis on.
    sharded_axis_count = logits.ndim - loss.averages_rows
    if not is_dense:
        sharded_axis_count = validation.normalize_axis(
            "the class axis `dim`", request.class_dim, logits.ndim
        )
    placements = [
        each if type(each) is Shard and each.dim < sharded_axis_count else Replicate()
        for each in logits.placements
    ]
    if is_dense and isinstance(request.labels, Tensor):
        validation.check_label_shape(request.labels.shape, logits.shape)
    for parameter, value in zip(loss.parameters, arguments[WEIGHT:], strict=False):
        if isinstance(value, Tensor):
            validation.check_broadcast(parameter.name, value.shape, logits.shape)
    label_arrays = () if is_dense else (LABELS, len(arguments) + LABEL_VALUES)
    shards = [
        _get_shard(value, logits, placements, index in label_arrays)
        if isinstance(value, Tensor)
        else value
        for index, value in enumerate(arguments)
    ]
    local = replace(request, arguments=shards, reduction=reduction)
    if reduction == "none":
        shape = logits.shape[:-1] if loss.averages_rows else logits.shape
        if loss.output_count > 1:
            shape = torch.Size((loss.output_count, *shape))
            placements = [
                Shard(each.dim + 1) if isinstance(each, Shard) else each for each in placements
            ]
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            run(local).contiguous(), mesh, placements, shape=shape, stride=strides
        )

    def gather_ranks(value: Tensor) -> Any:  # a DTensor, whose reductions are typed as Tensor
        """Return a tensor of each rank's scalar, with one axis for each axis of the mesh."""
        by_rank = [
            Shard(i) if each.is_shard() else Replicate() for i, each in enumerate(placements)
        ]
        return DTensor.from_local(value.reshape([1] * mesh.ndim), mesh, by_rank)

    if reduction == "sum":
        total: Tensor = gather_ranks(run(local)).sum()
        return total
    # A rank's mean is weighted by its share of the elements that are not ignored.
    count_arguments = (
        *shards[:WEIGHT],
        None,
        None,
        shards[IGNORE_INDEX],
        0.0,
        *shards[WEIGHT + len(loss.parameters) :],
    )
    with torch.no_grad():
        count = run(replace(local, loss=COUNT, arguments=count_arguments, reduction="sum"))
        share = count / gather_ranks(count).sum().full_tensor().clamp(min=1)
    is_empty = shards[LOGITS].numel() == 0 < logits.numel()  # its mean would be NaN
    value = run(replace(local, reduction="sum") if is_empty else local) * share
    is_even = all(
        logits.shape[each.dim] % mesh.size(i) == 0
        for i, each in enumerate(placements)
        if isinstance(each, Shard)
    )
    if is_even:  # as in stock, each rank then holds an estimate of the mean instead of a part of it
        rank_count = math.prod(mesh.size(i) for i, each in enumerate(placements) if each.is_shard())
        mean: Tensor = gather_ranks(value * rank_count).mean()
        return mean
    replicated: Tensor = gather_ranks(value).sum().redistribute(mesh, [Replicate()] * mesh.ndim)
    return replicated


def _get_shard(
    tensor: Tensor, logits: DTensor, placements: Sequence[Placement], is_label_array: bool
) -> Tensor:
    """Return the part of an input for this rank's logits. A plain tensor is replicated."""
    mesh, missing = logits.device_mesh, 0 if is_label_array else logits.ndim - tensor.ndim
    input_placements: list[Placement] = []
    grad_placements: list[Placement] = []
    for each in placements:
        axis = each.dim - missing if isinstance(each, Shard) else -1
        is_sharded = axis >= 0 and tensor.shape[axis] == logits.shape[axis + missing]
        input_placements.append(Shard(axis) if is_sharded else Replicate())
        grad_placements.append(
            Partial() if each.is_shard() and not is_sharded else input_placements[-1]
        )
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if list(tensor.placements) != input_placements or (
        tensor.requires_grad and input_placements != grad_placements
    ):
        tensor = tensor.redistribute(mesh, input_placements)
    return tensor.to_local(grad_placements=grad_placements)

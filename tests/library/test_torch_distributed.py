"""DDP, FSDP2 and DTensor, on two ranks."""

import pytest

from support import run_python

pytest.importorskip("torch")

RANKS = """
from functools import partial
import torch, torch.distributed as dist, torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close
from torch.distributed.fsdp import fully_shard
import sigmoid_losses.torch as losses
from sigmoid_losses.runtime import linear_head

def check_ddp(rank):
    layer, data, y = torch.nn.Linear(3, 5), torch.randn(8, 3), torch.rand(8, 5)
    expected = torch.autograd.grad(losses.bce_focal_loss(layer(data), y), layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    losses.BCEFocalLoss(backend="fused")(model(data[rank::2]), y[rank::2]).backward()
    assert_close(layer.weight.grad, expected[0])

def check_linear_head(rank, mesh):
    linear_head.CPU_TILE_ELEMENTS = 2**12
    data, y = torch.randn(200, 8), losses.Indices(torch.randint(150, (200,)))
    for wrap in (torch.nn.parallel.DistributedDataParallel, partial(fully_shard, mesh=mesh)):
        head = losses.FusedLinearLoss(8, 150, loss=losses.sigmoid_focal_loss, backend="fused")
        expected = losses.sigmoid_focal_loss(head(data), y, reduction="mean")
        expected = torch.autograd.grad(expected, (head.weight, head.bias))
        model = wrap(head)
        loss = model(data[rank::2], losses.Indices(y.indices[rank::2]))
        loss.backward()
        gradients = [each.grad for each in (head.weight, head.bias)]
        gradients = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]
        assert_close(gradients, expected)

def check_dice(mesh):
    x, y = torch.randn(4, 3, 5, 6), torch.rand(4, 3, 5, 6)
    shards = [distribute_tensor(each, mesh, [Shard(0)]) for each in (x, y)]
    assert_close(losses.dice_bce_loss(*shards).full_tensor(), losses.dice_bce_loss(x, y))

def check_dtensor(mesh, function, shape, axis, reduction, indices):
    x, w = torch.randn(shape, requires_grad=True), torch.rand(shape[1], requires_grad=True)
    y = torch.randint(0, shape[1], shape[:1]) if indices else torch.rand(shape)
    y[0] = y[0] if shape[0] == 1 else -100
    wrap = losses.Indices if indices else lambda labels: labels
    expected = function(x, wrap(y), w, reduction=reduction)
    distributed = [
        distribute_tensor(each.detach(), mesh, [placement]).requires_grad_(each.requires_grad)
        for each, placement in ((x, Shard(axis)), (y, Shard(0)), (w, Replicate()))
    ]
    logits, labels, weight = distributed
    actual = function(logits, wrap(labels), weight, reduction=reduction, backend="fused")
    assert_close(actual.full_tensor(), expected)
    (3 * actual.sum()).backward()
    gradients = [each.grad.full_tensor() for each in distributed[::2]]
    assert_close(gradients, torch.autograd.grad(3 * expected.sum(), (x, w)))

def main(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    check_ddp(rank)
    mesh, bce = init_device_mesh("cpu", (2,)), losses.binary_cross_entropy_with_logits
    for function in (bce, losses.multilabel_soft_margin_loss):
        for shape, axis in (((4, 6), 0), ((5, 7), 0), ((5, 7), 1), ((1, 7), 0)):
            for reduction in ("none", "mean", "sum"):
                for indices in (False, True):
                    check_dtensor(mesh, function, shape, axis, reduction, indices)
    x, y = (distribute_tensor(torch.rand(4, 6), mesh, [Shard(0)]) for _ in "xy")
    for reduction in ("mean", "sum"):
        ours = bce(x, y, reduction=reduction)
        stock = F.binary_cross_entropy_with_logits(x, y, reduction=reduction)
        assert ours.placements == stock.placements
        assert_close(ours.item(), stock.item(), rtol=1e-6, atol=0)
    compiled = torch.compile(bce, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, y).full_tensor(), bce(x, y).full_tensor())
    check_linear_head(rank, mesh)
    check_dice(mesh)
    dist.barrier()
    dist.destroy_process_group()
    print("same")
"""


def test_two_ranks_get_the_whole_batch_s_loss_and_gradient(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    code = "import ranks, torch; torch.multiprocessing.spawn(ranks.main, nprocs=2)"
    assert run_python(code, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo").count("same") == 2

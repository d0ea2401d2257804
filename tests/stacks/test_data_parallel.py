"""Under DDP and FSDP2, with the loss inside the model or outside, in real processes."""

import copy
import itertools
import os
import tempfile
import warnings

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support import ranks, readers
from tests.support.deferred import NanoGpt, is_fused, qwen, tokens, twins
from tests.support.heads import flat_loss
from thunder_lossfuse import defer_logits, explain, restore_logits

LOSSES = {
    "inside": lambda logits, loss, labels: loss,
    "outside": lambda logits, loss, labels: flat_loss(logits.float(), labels),
    "both": lambda logits, loss, labels: loss + readers.log_probs(logits, labels).mean() / 2,
}


def assert_trains_alike(mesh, model, wrap, loss, tolerance=1e-4):
    """Three steps, so that a stale weight would show. The logits of each are read after the last."""

    def backward(module, ids, labels):
        output = module(input_ids=ids, labels=None if loss == "outside" else labels)
        logits, inside = output if isinstance(output, tuple) else (output.logits, output.loss)
        LOSSES[loss](logits, inside, labels).backward()
        return logits

    alone, wrapped, rank = copy.deepcopy(model), wrap(defer_logits(model)), mesh.get_rank()
    kept, optimizers = [], [torch.optim.SGD(each.parameters(), lr=0.5, foreach=False) for each in (model, alone)]
    for ids, labels in tokens(3, 2, mesh.size(), 2, 6):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "thunder_lossfuse")
            logits = backward(wrapped, ids[rank], labels[rank])
        assert "linear" in explain(model)  # the warning would say if these logits were whole; kept ones may be
        expected = backward(alone, ids.flatten(0, 1), labels.flatten(0, 1))[2 * rank :][:2]
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert (ranks.whole(ours.grad) - theirs.grad).norm() <= tolerance * theirs.grad.norm() + 1e-7
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        kept.append((logits, expected))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logits, expected in kept:
            assert (logits - expected).norm() <= tolerance * expected.norm()


def ddp(mesh):
    others = {"bucket_cap_mb": 1, "broadcast_buffers": False, "gradient_as_bucket_view": True}
    for options, loss in itertools.product(
        ({}, others, {"find_unused_parameters": True}, {"static_graph": True}), LOSSES
    ):
        for model in (NanoGpt(tied=False, bias=True), qwen(tied=True)):
            assert_trains_alike(mesh, model, lambda each: DistributedDataParallel(each, **options), loss)  # noqa: B023
    assert_trains_alike(mesh, qwen(), lambda each: defer_logits(DistributedDataParallel(restore_logits(each))), "both")


def fsdp2(mesh):
    def wrap(model):
        if unit == "its own":
            fully_shard(model.lm_head, mesh=mesh, mp_policy=policy)
        fully_shard(model.body, mesh=mesh, mp_policy=policy)
        return fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=unit == "a root that reshards")

    for unit, loss, dtype in itertools.product(
        ("its own", "the root", "a root that reshards"), LOSSES, (None, torch.bfloat16)
    ):
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        assert_trains_alike(mesh, NanoGpt(tied=unit != "its own", bias=True), wrap, loss, 0.05 if dtype else 1e-4)
    for loss in LOSSES:
        assert_trains_alike(mesh, qwen(tied=True), lambda model: defer_logits(fully_shard(model, mesh=mesh)), loss)


def trainer(mesh):
    """For PEFT it sets `find_unused_parameters`, and with smoothing the loss is outside DDP."""

    def trained(model):
        settings = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
        settings |= {"learning_rate": 0.5, "label_smoothing_factor": 0.1, "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", **settings)
        (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train()
        assert trainer.model_wrapped.find_unused_parameters
        return model.state_dict()

    import peft

    rank = str(mesh.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    data = [{"input_ids": row, "labels": row} for row in tokens(16, 6)]
    models = twins(peft.get_peft_model(qwen(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)))
    with tempfile.TemporaryDirectory() as folder:
        torch.testing.assert_close(*map(trained, models))
    assert is_fused(models[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks(device):
    ranks.run([ddp, fsdp2, *[trainer] * (device == "cpu")], 2, device)

"""A head that transformers or torch has split over the classes."""

import tempfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from tests.support import ranks, readers, stacks, trainers
from tests.support.deferred import is_fused
from tests.support.heads import flat_loss
from tests.support.stacks import BUDGET, CLASSES, LENGTH, ROWS, assert_trains_alike, llama, measured
from thunder_lossfuse import defer_logits, patch_trl


def _whole(model):
    return map(ranks.whole, model.parameters())


def _loaded(folder, **sizes):
    if not sizes:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    config = transformers.distributed.DistributedConfig(**sizes)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def _assert_no_logit_crosses(step):
    assert max(size for _, size in ranks.collectives(step)) <= ROWS * LENGTH * 16 * 4


def with_transformers(sizes, mesh):
    def run(is_fused):
        model, tokens = _loaded(folder, **sizes).train(), stacks.batches(mesh.get_rank() // 2)
        model = defer_logits(model) if is_fused else model
        result = measured(partial(stacks.loop, model, stacks.sgd(model), tokens), partial(_whole, model), model)
        if is_fused:
            _assert_no_logit_crosses(lambda: model(input_ids=tokens[0], labels=tokens[0]).loss.backward())
        return result

    for tied in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            stacks.save(llama(tied, classes=CLASSES + tied), folder)
            assert_trains_alike(run)


def a_teacher_and_an_evaluation_with_transformers(mesh):
    """Without gradients, its layers multiply plain tensors."""

    def step(student, teacher):
        with torch.no_grad():
            target = teacher(input_ids=ids).logits
            evaluated = (output := student(input_ids=ids, labels=ids)).loss, readers.entropy(output.logits)
        (loss := readers.token_kl(student(input_ids=ids).logits, target).mean()).backward()
        return *evaluated, loss, ranks.whole(student.lm_head.weight.grad)

    with tempfile.TemporaryDirectory() as folder:
        trainers.save_models(folder)
        ids, (ours, eager) = (
            stacks.batches()[0],
            ([_loaded(f"{folder}/{name}") for name in ("student", "teacher")] for _ in "12"),
        )
    torch.testing.assert_close(step(*map(defer_logits, ours)), step(*eager), rtol=1e-4, atol=1e-5)
    assert all(map(is_fused, ours))


def under_trl(mesh):
    """TRL's own heads gather the weight. accelerate has no tensor parallelism on the CPU, so no trainer runs them."""
    from trl.trainer import distillation_trainer, utils

    def run(is_fused):
        def log_probs(ids):
            output = student(input_ids=ids, labels=ids, fused_lm_head=True)
            return output.loss - 0.1 * output.entropy.mean()

        def divergence(ids):
            with torch.no_grad():
                target = teacher.model(ids).last_hidden_state
            heads = student.lm_head.weight, teacher.lm_head.weight, torch.ones_like(ids)
            hidden = student.model(ids).last_hidden_state
            return distillation_trainer._chunked_divergence_loss(hidden, target, *heads, 0.3, vocab_size=CLASSES - 3)[0]

        assert patch_trl(is_fused) == is_fused
        student, teacher = (_loaded(f"{folder}/{name}").train() for name in ("student", "teacher"))
        teacher.requires_grad_(False)
        utils.add_fused_lm_head(student, temperature=0.8, outputs=("log_probs", "entropy"))
        loss_of, any_trainer = (
            divergence if has_teacher else log_probs,
            object.__new__(distillation_trainer.DistillationTrainer),
        )
        if is_fused:
            traffic = ranks.collectives(lambda: loss_of(stacks.batches()[0, :1, :8]))
            assert max(size for _, size in traffic) < 1000 * 16 * 4, traffic
        return measured(
            partial(stacks.loop, student, stacks.sgd(student), stacks.batches(), loss_of),
            partial(_whole, student),
            any_trainer,
        )

    with tempfile.TemporaryDirectory() as folder:
        trainers.save_models(folder)
        for has_teacher in (False, True):
            assert_trains_alike(run, fused_with="linear, sharded classes")


class _Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm, self.output = nn.Embedding(CLASSES, 16), nn.LayerNorm(16), nn.Linear(16, CLASSES)

    def forward(self, ids):
        return self.output(self.norm(self.embedding(ids)))


def with_torch(mesh):
    def run(is_fused):
        model, plan = _Model(), {"output": ColwiseParallel(output_layouts=layout, use_local_output=not is_split)}
        if has_sequence_parallelism:
            plan["embedding"], plan["norm"] = (
                RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
                SequenceParallel(use_local_output=True),
            )
            plan["output"] = ColwiseParallel(
                input_layouts=Shard(1), output_layouts=layout, use_local_output=not is_split
            )
        if is_fused and order == "before":
            defer_logits(model, head="output", memory_budget=BUDGET)
        parallelize_module(model, mesh, plan)
        if is_fused and order == "after":
            defer_logits(model, head="output", memory_budget=BUDGET)

        def loss_of(ids):
            return ranks.whole(flat_loss(model(ids).float(), ids.roll(1)))

        with loss_parallel() if is_split else nullcontext():
            train = partial(stacks.loop, model, stacks.sgd(model), stacks.batches(), loss_of)
            result = measured(train, partial(_whole, model), model)
            if is_fused:
                _assert_no_logit_crosses(lambda: loss_of(stacks.batches()[0]).backward())
        return result

    for is_split, has_sequence_parallelism, order in (
        (True, False, "before"),
        (True, True, "after"),
        (False, True, "before"),
    ):
        layout = Shard(-1) if is_split else Replicate()
        assert_trains_alike(run)


def fsdp2_around_loss_parallel(_):
    def run(is_fused):
        model = parallelize_module(_Model(), mesh["tp"], {"output": ColwiseParallel(use_local_output=False)})
        fully_shard(model.output, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh["dp"])
        model = defer_logits(model, head="output") if is_fused else model
        tokens = stacks.batches(mesh["dp"].get_local_rank())
        train = partial(
            stacks.loop, model, stacks.sgd(model), tokens, lambda ids: flat_loss(model(ids), ids.roll(1)).to_local()
        )
        with loss_parallel():
            return measured(train, partial(_whole, model), model)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert_trains_alike(run)


def test_two_ranks():
    ranks.run([partial(with_transformers, {}), a_teacher_and_an_evaluation_with_transformers, with_torch], 2)


def test_trl():
    ranks.run([under_trl], 2)


def test_four_ranks_with_fsdp2():
    ranks.run([partial(with_transformers, {"tp_size": 2, "fsdp_size": 2}), fsdp2_around_loss_parallel], 4)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "backend"), [(1, "nccl"), (2, "gloo")])
def test_torch_on_one_gpu(count, backend):
    ranks.run([with_torch], count, "cuda", backend)

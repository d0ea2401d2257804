"""DeepSpeed's ZeRO stages, on two processes."""

import os
import tempfile
from functools import partial

import accelerate
import pytest
import torch
import transformers

from tests.support import ranks, stacks, trainers
from tests.support.stacks import ACCUMULATED, BUDGET, ROWS, assert_trains_alike, llama, measured
from thunder_lossfuse import defer_logits, patch_trl, restore_logits


def _deepspeed():
    """On the CPU it would build C++ operators that it can do without, and accelerate would give it no back end."""
    if not torch.cuda.is_available():
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


def _config(stage, offloads=False):
    zero = {"stage": stage, "reduce_bucket_size": 2**16}
    if stage == 3:  # or it would keep parameters as small as these whole
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    else:
        zero |= {"allgather_bucket_size": 2**16}
    for name in ("offload_optimizer", "offload_param")[: offloads * (1 + (stage == 3))]:
        zero[name] = {"device": "cpu"}
    sizes = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": ACCUMULATED}
    optimizer = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return {"zero_optimization": zero, "gradient_clipping": 1.0, **sizes, **optimizer}


def _parameters(model):
    with _deepspeed().zero.GatheredParameters(list(model.parameters())):
        return [each.detach().clone() for each in model.parameters()]


def a_plain_loop(stage, mesh):
    """With the loss outside, DeepSpeed's hook runs on the logits. Without `engine.backward`, that hook scales."""

    def run(is_fused):
        def train():
            for ids in stacks.batches(mesh.get_rank()):
                output = engine(input_ids=ids, labels=ids if backward == "inside" else None)
                loss = output.loss if backward == "inside" else stacks.next_token_loss(output.logits, ids)
                loss.backward() if backward == "torch's" else engine.backward(loss)
                engine.step()
                yield loss.detach()

        model = llama(tied)
        if is_fused and order == "before":
            defer_logits(model, memory_budget=BUDGET)
        with torch.device("cpu"):
            engine, *_ = _deepspeed().initialize(
                model=model, optimizer=stacks.sgd(model), config=_config(stage, offloads)
            )
        if is_fused and order == "after":
            containers = [type(each._parameters) for each in model.modules()]
            defer_logits(restore_logits(defer_logits(engine)), memory_budget=BUDGET)
            assert stage < 3 or containers == [type(each._parameters) for each in model.modules()]
        return measured(train, partial(_parameters, model), engine)

    for order, offloads, tied, backward in (
        ("before", False, False, "inside"),
        ("after", False, True, "torch's"),
        ("before", True, True, "outside"),
        ("after", True, False, "outside"),
    ):
        assert_trains_alike(run)


def under_trainer(stage, mesh):
    """The model is built in shards under ZeRO-3, which also replaces `F.linear`."""

    def run(is_fused):
        arguments = transformers.TrainingArguments(
            deepspeed=_config(stage, offloads), **stacks.training_settings(folder)
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        if is_fused:
            defer_logits(model, memory_budget=BUDGET)
        trainer = transformers.Trainer(model, arguments, train_dataset=stacks.dataset(mesh.size()))
        result = measured(lambda: trainer.train() and stacks.logged_losses(trainer), partial(_parameters, model), model)
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        assert trainer.accelerator.num_processes == 2
        assert (torch.nn.functional.linear.__name__ == "zero3_linear_wrap") == (stage == 3)
        trainers.forget_state()
        return result

    _deepspeed()
    with tempfile.TemporaryDirectory() as folder:
        stacks.save(llama(), folder)
        for offloads in (False, True):
            assert_trains_alike(run)


def under_trl(stage, mesh):
    """The other run has TRL's own head."""

    def run(is_fused):
        assert patch_trl(is_fused) == is_fused
        trainer = trainers.built(case, folder, deepspeed=_config(stage) | {"train_micro_batch_size_per_gpu": "auto"})
        result = measured(partial(trainers.train, trainer), partial(_parameters, trainer.model), trainer)
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        trainers.forget_state()
        return result

    _deepspeed()
    with tempfile.TemporaryDirectory() as folder:
        trainers.save_models(folder)
        for case in ("SFT", "GRPO", "Distillation")[: 2 + (stage == 3)]:
            assert_trains_alike(run)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_two_ranks(stage):
    ranks.run([partial(each, stage) for each in (a_plain_loop, under_trainer, under_trl)], 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "backend"), [(1, "nccl"), (2, "gloo")])
def test_zero_3_on_one_gpu(count, backend):
    ranks.run([partial(a_plain_loop, 3)], count, "cuda", backend)

"""Lightning's Fabric and Trainer in each precision, and litgpt's model and losses."""

from functools import partial

import pytest
import thunder
import torch
import torch.distributed as dist

from tests.support import ranks, stacks
from tests.support.stacks import ACCUMULATED, BUDGET, CLASSES, assert_trains_alike, llama, measured
from thunder_lossfuse import defer_logits, lossfuse_ex

# Each with the tolerance for the parameters' updates, which are themselves rounded if the parameters are narrow.
PRECISIONS = {"32-true": 1e-3, "64-true": 1e-3, "bf16-mixed": 0.03, "bf16-true": 0.05, "16-true": 0.05}
ON_A_GPU = {"32-true": 1e-3, "bf16-mixed": 0.03, "16-mixed": 0.01}


def _options(precision, mesh):
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    device = torch.get_default_device()
    strategy = {"parallel_devices": [device] * mesh.size(), "process_group_backend": dist.get_backend()}
    return {"accelerator": device.type, "precision": precision}, strategy | {
        "cluster_environment": TorchElasticEnvironment()
    }


def _fabric(precision, mesh):
    from lightning.fabric import Fabric, strategies

    options, strategy = _options(precision, mesh)
    fabric = Fabric(
        strategy=strategies.DDPStrategy(**strategy), devices=1 if torch.cuda.is_available() else mesh.size(), **options
    )
    fabric.launch()
    return fabric


def under_fabric(precisions, mesh):
    def run(is_fused):
        fabric, model = _fabric(precision, mesh), llama()
        model = defer_logits(model, memory_budget=BUDGET or 2**23) if is_fused else model
        wrapped, optimizer = fabric.setup(model, stacks.sgd(model))
        outside = (lambda ids: stacks.next_token_loss(wrapped(input_ids=ids).logits, ids)) if is_outside else None
        train = partial(stacks.loop, wrapped, optimizer, stacks.batches(mesh.get_rank()), outside, fabric.backward)
        return measured(train, model.parameters, wrapped)

    for precision, tolerance in precisions.items():
        for is_outside in (True, False)[: 1 + (precision in ("32-true", "bf16-mixed"))]:
            assert_trains_alike(run, tolerance)


def under_trainer(precisions, mesh):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = llama(), []

        def training_step(self, ids):
            self.losses.append((loss := self.model(input_ids=ids, labels=ids).loss).item())
            return loss

        def configure_optimizers(self):
            return stacks.sgd(self)

    def run(is_fused):
        module, (options, strategy) = Module(), _options(precision, mesh)
        module = defer_logits(module, memory_budget=BUDGET or 2**23) if is_fused else module
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        steps = {"max_epochs": 1, "accumulate_grad_batches": ACCUMULATED, "devices": mesh.size()}
        trainer = lightning.Trainer(
            strategy=lightning.pytorch.strategies.DDPStrategy(**strategy), **options, **steps, **quiet
        )
        module.to({"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision, torch.float32))
        tokens = iter(stacks.batches(mesh.get_rank()))
        return measured(lambda: trainer.fit(module, tokens) or module.losses, module.parameters, module)

    for precision, tolerance in precisions.items():
        assert_trains_alike(run, tolerance)


def _litgpt():
    import litgpt

    torch.manual_seed(0)
    sizes = {"block_size": stacks.LENGTH, "n_layer": 1, "n_head": 2, "n_embd": 16, "intermediate_size": 32}
    return litgpt.GPT(litgpt.Config(vocab_size=CLASSES, padded_vocab_size=2 * CLASSES, **sizes))


def _pretraining(model, ids):
    from litgpt.utils import chunked_cross_entropy

    return chunked_cross_entropy(model(ids[:, :-1]), ids[:, 1:])


def _fine_tuning(model, ids):
    from litgpt.utils import chunked_cross_entropy

    logits = model(ids, lm_head_chunk_size=64)
    logits[-1] = logits[-1][..., :-1, :]
    return chunked_cross_entropy(logits, ids[..., 1:])


def litgpt_under_fabric(mesh):
    def run(is_fused):
        fabric, model = _fabric("32-true", mesh), _litgpt()
        model = defer_logits(model) if is_fused else model
        wrapped, optimizer = fabric.setup(model, stacks.sgd(model))
        tokens, loss_of = stacks.batches(mesh.get_rank()), partial(loss, wrapped)
        return measured(
            partial(stacks.loop, wrapped, optimizer, tokens, loss_of, fabric.backward), model.parameters, model
        )

    for loss in (_pretraining, _fine_tuning):
        assert_trains_alike(run)


@pytest.mark.parametrize("scenario", [under_fabric, under_trainer])
def test_each_precision(scenario):
    ranks.run([partial(scenario, PRECISIONS)], 2)


def test_litgpt_deferred():
    ranks.run([litgpt_under_fabric], 2)


@pytest.mark.parametrize("loss", [_pretraining, _fine_tuning])
def test_litgpt_under_thunder(loss):
    class WithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = _litgpt()

        def forward(self, ids):
            return loss(self.model, ids)

    def run(is_fused):
        model = WithLoss()
        fn = thunder.jit(model, executors=[lossfuse_ex, *thunder.get_default_executors()]) if is_fused else model
        fn(stacks.batches()[0])  # compiles
        return measured(partial(stacks.loop, fn, stacks.sgd(model), stacks.batches(), fn), model.parameters, fn)

    assert_trains_alike(run)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "backend"), [(1, "nccl"), (2, "gloo")])
def test_fabric_on_one_gpu(count, backend):
    ranks.run([partial(under_fabric, ON_A_GPU)], count, "cuda", backend)

"""Under DDP and FSDP2, each rank's part of a batch gives the gradients of one process with the whole batch."""

import copy
from functools import partial

import pytest
import thunder.distributed
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support import ranks, readers
from tests.support.heads import flat_loss
from tests.support.helpers import compiled_with_lossfuse, extended, operators
from thunder_lossfuse import explain, functional, loss_only

CLASSES = 43  # so that the shards are uneven


class Model(nn.Module):
    def __init__(self, tied, loss=flat_loss):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(CLASSES, 16), nn.Linear(16, 16), nn.Linear(16, CLASSES)
        self.head.weight, self.loss = self.embedding.weight if tied else self.head.weight, loss

    def hidden(self, tokens):
        return self.body(self.embedding(tokens)).tanh()

    def forward(self, input_ids, labels):
        return self.loss(self.head(self.hidden(input_ids)).float(), labels)


class InFunctional(Model):
    def forward(self, input_ids, labels):
        head = self.head
        return functional.linear_cross_entropy(self.hidden(input_ids), head.weight, labels, linear_bias=head.bias)


def assert_trains_alike(mesh, model, wrap, tolerance=1e-5):
    """Two steps, so that a stale copy of a weight would show. Each accumulates two batches."""
    alone, wrapped = copy.deepcopy(model), wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5, foreach=False) for each in (model, alone)]
    for _ in range(2):
        for tokens, labels in torch.randint(CLASSES, (2, 2, mesh.size(), 2, 6)):
            own = wrapped(input_ids=tokens[mesh.get_rank()].clone(), labels=labels[mesh.get_rank()].clone())
            for output in (own, alone(input_ids=tokens.flatten(0, 1), labels=labels.flatten(0, 1))):
                getattr(output, "loss", output).backward()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert (ranks.whole(ours.grad) - expected.grad).norm() <= tolerance * expected.grad.norm() + 1e-7
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return wrapped


def _sharded(model, mesh, **options):
    for layer in [model.body] if isinstance(model, Model) else model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def _mean_log_prob(logits, labels):
    return -readers.log_probs(logits, labels).mean()


def ddp(mesh):
    for tied in (False, True):
        wrapped = assert_trains_alike(mesh, Model(tied), lambda m: DistributedDataParallel(compiled_with_lossfuse(m)))
        assert operators(wrapped.module) == ["linear_cross_entropy"]
    model = Model(True, _mean_log_prob)
    wrapped = assert_trains_alike(
        mesh, model, lambda m: compiled_with_lossfuse(DistributedDataParallel(m), "thunderfx")
    )
    assert operators(wrapped) == ["linear_readout"]


def fsdp2(mesh):
    def wrap(**options):
        torch.compiler.reset()
        return lambda model: compiled_with_lossfuse(_sharded(model, mesh, **options), "thunderfx")

    for tied in (False, True):
        wrapped = assert_trains_alike(mesh, Model(tied), wrap(reshard_after_forward=True))
        assert operators(wrapped) == ["linear_cross_entropy"]
    in_bf16 = wrap(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert operators(assert_trains_alike(mesh, Model(True, _mean_log_prob), in_bf16, 0.05)) == ["linear_readout"]
    for tied in (False, True):
        assert_trains_alike(mesh, InFunctional(tied), lambda m: _sharded(m, mesh, reshard_after_forward=True))


def a_head_that_fsdp2_gathers_by_itself(mesh):
    def wrap(model):
        fully_shard(model.head, mesh=mesh)
        return compiled_with_lossfuse(_sharded(model, mesh), "thunderfx")

    wrapped = assert_trains_alike(mesh, Model(False), wrap)
    assert operators(wrapped) == ["cross_entropy"] and "the logits are made outside this graph" in explain(wrapped)


def a_weight_that_is_not_gathered(mesh):
    head, hidden = fully_shard(nn.Linear(16, CLASSES), mesh=mesh), torch.randn(mesh.size(), 6, 16)
    labels = torch.randint(CLASSES, (mesh.size(), 6))
    for name, own_labels in (("labels", labels[mesh.get_rank()]), ("hidden states", labels[0])):
        with pytest.raises(ValueError, match=f"the same {name}. If the weight is FSDP's shard"):
            functional.linear_cross_entropy(hidden[mesh.get_rank()], head.weight, own_labels)


def thunders_own_fsdp(mesh):
    for tied in (False, True):
        alone = copy.deepcopy(model := Model(tied))
        tokens, labels = torch.randint(CLASSES, (2, mesh.size(), 6))
        compiled = thunder.distributed.fsdp(compiled_with_lossfuse(model), device=tokens.device)
        compiled(tokens[mesh.get_rank()], labels[mesh.get_rank()]).backward()
        alone(tokens, labels).backward()
        padded = F.pad(alone.head.weight.grad, (0, 0, 0, -CLASSES % mesh.size()))
        expected = padded.chunk(mesh.size())[mesh.get_rank()]
        torch.testing.assert_close(compiled.get_parameter("head.weight").grad, expected)
        assert operators(compiled) == ["linear_cross_entropy"]


def _qwen(tied, layers):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=CLASSES, num_hidden_layers=layers, tie_word_embeddings=tied, **sizes)
    return transformers.Qwen2ForCausalLM(config)


def _assert_head_is_fused(wrapper):
    assert "linear, " in explain(wrapper) and "separate" not in explain(wrapper)


def loss_only_then_ddp(mesh):
    wrapped = assert_trains_alike(mesh, _qwen(True, 0), lambda m: DistributedDataParallel(loss_only(m)), 1e-4)
    _assert_head_is_fused(wrapped.module)


def loss_only_then_fsdp2(mesh, layers=0):
    _assert_head_is_fused(assert_trains_alike(mesh, _qwen(True, layers), lambda m: _sharded(loss_only(m), mesh), 1e-4))


def fsdp2_then_loss_only(mesh):
    wrapper = assert_trains_alike(mesh, _qwen(False, 0), lambda m: loss_only(_sharded(m, mesh)), 1e-4)
    wrapper.set_requires_gradient_sync(False)
    _assert_head_is_fused(wrapper)


@pytest.mark.parametrize(
    ("scenario", "count"),
    [
        extended(ddp, 2),
        (ddp, 3),
        (fsdp2, 2),
        extended(fsdp2, 3),
        (a_head_that_fsdp2_gathers_by_itself, 2),
        (a_weight_that_is_not_gathered, 3),
        extended(thunders_own_fsdp, 2),
        extended(loss_only_then_ddp, 2),
        extended(loss_only_then_fsdp2, 2),
        extended(partial(loss_only_then_fsdp2, layers=1), 2),
        (fsdp2_then_loss_only, 2),
    ],
)
def test_on_the_cpu(scenario, count):
    ranks.run([scenario], count)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [ddp, fsdp2])
def test_on_one_gpu(scenario):
    ranks.run([scenario], 2, "cuda")

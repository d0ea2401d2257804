"""A pipeline, torchtitan, Liger, offloading, and the recipes for verl and OpenRLHF."""

import importlib.util
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.distributed import pipelining

from tests.support import ranks, stacks, trainers
from tests.support.heads import flat_loss
from tests.support.stacks import BUDGET, CLASSES, ROWS, assert_trains_alike, llama, measured
from thunder_lossfuse import defer_logits, explain, patch_trl


def a_pipeline(mesh):
    """The schedule joins the last stage's outputs."""

    def run(is_fused):
        def train():
            for ids in stacks.batches(count=stacks.STEPS):
                losses = []
                output = schedule.step(target=ids.roll(1), losses=losses) if is_last else schedule.step(ids)
                assert not is_last or output.shape == (*ids.shape, CLASSES)
                optimizer.step()
                optimizer.zero_grad()
                yield sum(losses)

        torch.manual_seed(0)
        module = (nn.Embedding(CLASSES, 16), nn.Sequential(nn.LayerNorm(16), nn.Linear(16, CLASSES)))[is_last]
        module = defer_logits(module, head="1") if is_fused and is_last else module
        stage = pipelining.PipelineStage(module, mesh.get_rank(), 2, torch.device("cpu"))
        schedule, optimizer = kind(stage, ROWS // 2, flat_loss), stacks.sgd(module)
        return measured(train, module.parameters, module)

    is_last = mesh.get_rank() == 1
    for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        if is_last:
            assert_trains_alike(run)
        else:
            torch.testing.assert_close(*[run(is_fused).updates for is_fused in (False, True)], rtol=1e-3, atol=1e-6)


def test_a_pipelines_last_stage():
    ranks.run([a_pipeline], 2)


@pytest.mark.parametrize("chunks", [None, 2])
def test_torchtitans_head(chunks):
    """Its linear layer is a custom autograd function, and its chunked loss has a backward pass for each chunk."""
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.models.common.linear.linear import Linear

    def run(is_fused):
        def loss_of(ids):
            hidden, labels = model["embedding"](ids.flatten()), ids.roll(1).flatten()
            return loss(hidden if chunks else head(hidden), labels, torch.tensor(len(labels)))[0]

        torch.manual_seed(0)
        head = Linear.Config(in_features=16, out_features=CLASSES).build()
        model = nn.ModuleDict({"embedding": nn.Embedding(CLASSES, 16), "lm_head": head})
        assert head(torch.ones(2, 16)).grad_fn.name() == "_LinearFunctionBackward"
        loss = ChunkedLossWrapper.Config(num_chunks=chunks).build() if chunks else CrossEntropyLoss.Config().build()
        if chunks:
            loss.set_lm_head(head)
        model = defer_logits(model) if is_fused else model
        return measured(
            partial(stacks.loop, model, stacks.sgd(model), stacks.batches(), loss_of), model.parameters, model
        )

    assert_trains_alike(run)


def ligers_layers(folder, mesh):
    """Liger changes transformers for the whole process. On the CPU, Triton's interpreter can run only its RoPE."""

    def run(is_fused):
        model = defer_logits(llama(), memory_budget=2**18) if is_fused else llama()
        arguments = transformers.TrainingArguments(**stacks.training_settings(folder), **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        result = measured(partial(trainers.train, trainer), model.parameters, model)
        assert "liger" in transformers.models.llama.modeling_llama.apply_rotary_pos_emb.__name__
        return result

    layers = {} if torch.cuda.is_available() else {"swiglu": False, "rms_norm": False}
    settings = {"use_liger_kernel": True, "liger_kernel_config": {"fused_linear_cross_entropy": False, **layers}}
    data = [{name: ids[:24] for name, ids in row.items()} for row in stacks.dataset()]
    with torch.device("cpu"):
        assert_trains_alike(run)


def ligers_head(mesh):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model, ids = defer_logits(llama(classes=64)), stacks.batches()[0, :1, :8] % 64
    apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False, model=model)
    model(input_ids=ids, labels=ids).loss.backward()
    assert "Liger's own fused head takes the loss" in explain(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_liger(device, tmp_path):
    ranks.run([partial(ligers_layers, str(tmp_path)), ligers_head], 1, device)


def test_a_model_that_accelerate_has_dispatched(eager_device, tmp_path):
    """On a GPU it sends the logits to the CPU, where the tokens came from."""
    import accelerate

    def run(is_fused):
        with torch.device("cpu"):
            model, tokens = llama(), stacks.batches()
        places = {"model": "cpu" if eager_device == "cpu" else 0, "lm_head": "cpu" if eager_device == "cpu" else 0}
        model = accelerate.dispatch_model(model, places, force_hooks=True)
        model = defer_logits(model, memory_budget=BUDGET) if is_fused else model
        return measured(partial(stacks.loop, model, stacks.sgd(model), tokens), model.parameters, model)

    assert_trains_alike(run)


@pytest.mark.gpu
def test_trls_activation_offloading():
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    def run(is_fused):
        def loss_of(ids):
            with offloading:
                return model(input_ids=ids, labels=ids).loss

        model = defer_logits(llama(), memory_budget=BUDGET) if is_fused else llama()
        offloading = get_act_offloading_ctx_manager(model)
        return measured(
            partial(stacks.loop, model, stacks.sgd(model), stacks.batches(), loss_of), model.parameters, model
        )

    with torch.device("cuda"):
        assert_trains_alike(run)


def test_hooks_that_offload_get_no_weight_from_trls_head(tmp_path):
    def pack(tensor):
        sizes.append(tensor.shape)
        return tensor

    trainers.save_models(tmp_path)
    trainer, sizes = trainers.built("SFT", str(tmp_path), use_cpu=True, max_steps=2), []
    try:
        assert patch_trl()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            trainers.train(trainer)
        assert "linear" in explain(trainer) and sizes and not any(CLASSES in shape for shape in sizes)
    finally:
        patch_trl(False)


def _recipe(name):
    """The snippet of the manual that defines this function."""
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    (source,) = [each for each in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if f"def {name}(" in each]
    return source


def _assert_recipe_trains_alike(ours, theirs, as_in_the_engine):
    def run(is_fused):
        model = defer_logits(llama()) if is_fused else llama()
        log_probs = ours if is_fused else theirs

        def loss_of(ids):
            advantages = ids.flatten().remainder(3) - 0.5
            return -(
                as_in_the_engine(log_probs, model(input_ids=ids).logits, ids.roll(-1, 1)).flatten() * advantages
            ).mean()

        return measured(
            partial(stacks.loop, model, stacks.sgd(model), stacks.batches(), loss_of), model.parameters, model
        )

    assert_trains_alike(run)


def test_the_recipe_for_verl(monkeypatch):
    def as_in_verl(log_probs, logits, labels):
        logits = logits.view(1, -1, CLASSES).squeeze(0)
        logits.div_(torch.full((len(logits), 1), 0.8))
        return log_probs(logits=logits, labels=labels.flatten(), inplace_backward=True)

    from verl.utils import torch_functional

    theirs = torch_functional.logprobs_from_logits
    monkeypatch.setattr(torch_functional, "logprobs_from_logits", theirs)  # which puts it back afterwards
    exec(_recipe("logprobs_from_logits"), {})
    _assert_recipe_trains_alike(torch_functional.logprobs_from_logits, theirs, as_in_verl)


def test_the_recipe_for_openrlhf():
    """Its package imports flash-attn, which needs a GPU to build. So this loads the one file, and takes no actor."""

    def as_in_openrlhf(log_probs, logits, labels):
        return log_probs(logits.to(torch.float32).div_(0.8), labels)

    (folder,) = importlib.util.find_spec("openrlhf").submodule_search_locations
    spec = importlib.util.spec_from_file_location("utils", Path(folder, "models", "utils.py"))
    spec.loader.exec_module(utils := importlib.util.module_from_spec(spec))
    assert 'log_probs_from_logits(output["logits"], rolled_sequences)' in Path(folder, "models", "actor.py").read_text()
    lines = [line for line in _recipe("log_probs_from_logits").splitlines() if "openrlhf" not in line]
    exec("\n".join(lines), names := {})
    _assert_recipe_trains_alike(names["log_probs_from_logits"], utils.log_probs_from_logits, as_in_openrlhf)

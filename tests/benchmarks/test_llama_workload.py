import copy
import gc
import weakref

import torch

from benchmarks import llama_workload as workload
from benchmarks.llama_workload import LLAMA_1B, TINY, Batch, MasterAdamW, Trainer
from parallel_core import models
from parallel_core._autograd.grad_owners import accumulated_grad
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.cards import pretending

CPU = torch.device("cpu")


def test_the_peers_optimizer_is_clipped_adamw_on_fp32_weights():
    model = torch.nn.Linear(5, 3, dtype=torch.bfloat16)
    exact, options = copy.deepcopy(model).float(), {"lr": 0.1, "eps": 0.1}
    theirs, plain = MasterAdamW(model, **options), torch.optim.AdamW(exact.parameters(), **options)
    for size in (10, 0.01, 3):
        for weight, twin in zip(model.parameters(), exact.parameters(), strict=True):
            weight.grad = size * torch.randn_like(weight)
            twin.grad = weight.grad.float()
        torch.nn.utils.clip_grad_norm_(exact.parameters(), 1.0)
        plain.step()
        theirs.step()
    torch.testing.assert_close(theirs._masters, [weight.detach() for weight in exact.parameters()])
    assert torch.equal(model.weight, theirs._masters[0].bfloat16())


def test_flops_are_the_models_with_half_of_attention():
    model, square = models.build(LLAMA_1B.config(), device="meta"), 12 * 16 * 2048 * 2048**2
    assert LLAMA_1B.flops([2048] * 4) == model.flops(4, 2048) - 4 * square // 2


def test_a_gpus_packed_attention_equals_a_call_for_each_document():
    documents = Batch.draw(2, 16, True, 9, CPU).documents
    inputs = [torch.randn(2, 16, heads, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
    expected = workload.attend(*(x.float() for x in inputs), documents).flatten(0, 1)
    with pretending("H100"):
        out = workload.attend_varlen(*(x.flatten(0, 1) for x in inputs), documents)
        grads = torch.autograd.grad(out.square().sum(), inputs)
    torch.testing.assert_close(out.float(), expected, atol=0.02, rtol=0.02)
    torch.testing.assert_close(
        grads, torch.autograd.grad(expected.square().sum(), inputs), atol=0.1, rtol=0.05
    )


def test_a_turn_leaves_no_optimizer_state_for_the_next_contender():
    model, batch, buffers = (
        workload.our_llama(TINY, TINY.weights(CPU), CPU),
        Batch.draw(2, 8, False, 9, CPU),
        [],
    )

    def optimizer(model, **options):
        made = DistributedOptimizer(model, torch.optim.AdamW, mesh=None, **options)
        buffers.extend(
            weakref.ref(accumulated_grad(weight).untyped_storage()) for weight in model.parameters()
        )
        return made

    loss = lambda: model(batch.ids, targets=batch.targets).loss_sum  # noqa: E731
    assert Trainer(model, loss, model.norm.weight, 2, optimizer).workload().contender.run() > 0
    gc.collect()
    assert buffers
    assert all(buffer() is None for buffer in buffers)

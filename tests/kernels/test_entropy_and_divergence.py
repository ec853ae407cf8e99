"""Log-probabilities, entropy and the KL divergence: each way to their gradients, hard logits, and memory."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import parallel_kernels as kernels
from parallel_kernels.errors import ConfigError, InputError
from tests.kernels.cases import reference_kl, reference_policy
from tests.kernels.compare import assert_close, assert_matches, randn
from tests.kernels.test_losses import Watch, head


@pytest.mark.parametrize(("reduction", "chunk_size"), [("none", None), ("mean", 4)])
def test_each_result_has_its_own_gradient(device, reduction, chunk_size):
    """Rows that the loss gives no weight may still get some from the others. Some classes are banned."""
    hidden, weight, target = head(classes=37, device=device)
    target = target.clamp(min=20).index_fill(0, torch.tensor([2], device=device), -100)
    bias = torch.zeros(37, device=device).masked_fill(torch.arange(37, device=device) < 17, -math.inf)
    options = {"temperature": 0.6, "z_loss": 0.1, "reduction": reduction}
    asked = {"log_probs": True, "entropy": True, "bias": bias, "chunk_size": chunk_size}
    for part in (slice(3), slice(1, 2), slice(2, 3)):
        assert_matches(
            lambda x, w, part=part: kernels.linear_cross_entropy(x, w, target, **options, **asked)[part],
            lambda x, w, part=part: reference_policy(x @ w.T + bias, target, **options)[part],
            [hidden, weight],
        )


def test_the_entropy_of_large_logits_does_not_cancel(device):
    logits = (torch.randn(2, 9000) * torch.tensor([[1.0], [30.0]]) + 3000).to(device)
    target = torch.zeros(2, dtype=torch.int64, device=device)
    entropy = kernels.cross_entropy(logits, target, entropy=True).entropy
    assert_close(entropy, reference_policy(logits.double(), target)[2])


def test_the_z_loss_is_reported_at_no_cost_in_matmuls():
    hidden, weight, target = head(rows=40)
    with Watch() as watch:
        out = kernels.linear_cross_entropy(hidden, weight, target, z_loss=0.1, return_z_loss=True)
        out.loss.backward()
    assert (watch.matmuls, out.z_loss.requires_grad, out.entropy) == (3, False, None)
    assert_close(out.z_loss, 0.1 * (hidden @ weight.T).logsumexp(1).square().mean())
    assert_close(out.loss - out.z_loss, F.cross_entropy(hidden @ weight.T, target))


@pytest.mark.parametrize(
    ("reduction", "chunk_size", "matmuls"),
    [("none", None, 4), ("mean", 6, 4), ("sum", 3, 8), ("none", 3, 12)],
)
def test_the_divergence_from_a_wider_bf16_teacher_that_bans_classes(device, reduction, chunk_size, matmuls):
    hidden, weight, _ = head(features=16, classes=37, device=device)
    # Small integers, whose products bf16 holds exactly.
    teacher = [torch.randint(-1, 2, (n, 20)).to(device, torch.bfloat16).requires_grad_() for n in (6, 37)]
    banned = torch.zeros(37, dtype=torch.bfloat16).masked_fill(torch.arange(37) % 20 < 17, -math.inf)
    options = {
        "mask": torch.arange(6, device=device) != 4,
        "teacher_bias": banned.to(device),
        "temperature": 2,
    }
    options |= {"reduction": reduction, "chunk_size": chunk_size, "logit_scale": 0.5}

    def loss(function, x, w):
        return function(x, w, *teacher, **options)

    assert_matches(partial(loss, kernels.linear_kl_divergence), partial(loss, reference_kl), [hidden, weight])
    with Watch() as watch:
        loss(kernels.linear_kl_divergence, hidden, weight).sum().backward()
    assert device != "cpu" or watch.matmuls == matmuls
    assert [x.grad for x in teacher] == [None, None]
    assert not {"_local_scalar_dense", "nonzero", "is_nonzero"} & set(watch.calls)


def test_a_model_does_not_diverge_from_itself(device):
    hidden, weight = randn(3, 2, 8, device=device), randn(50, 8, device=device)
    loss = kernels.linear_kl_divergence(hidden, weight, hidden, weight, softcap=3.0, teacher_softcap=3.0)
    loss.backward()
    assert (loss.item(), weight.grad.abs().max().item()) == (0, 0)


def test_bad_arguments_are_refused_by_name():
    hidden, weight, target = head()
    for change, message in [
        ({"teacher_hidden": hidden[:5]}, "teacher_hidden has shape"),
        ({"teacher_weight": weight[:5]}, "teacher_weight has shape"),
        ({"teacher_weight": weight.bfloat16()}, "teacher_weight has torch.bfloat16"),
        ({"mask": target}, "mask has dtype"),
    ]:
        with pytest.raises(InputError, match=message):
            kernels.linear_kl_divergence(
                hidden, weight, **{"teacher_hidden": hidden, "teacher_weight": weight} | change
            )
    for temperature in (0, math.nan, torch.ones(6)):
        with pytest.raises(ConfigError, match="temperature"):
            kernels.linear_cross_entropy(hidden, weight, target, temperature=temperature)


@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
@pytest.mark.parametrize(
    ("rows", "backend"), [(2048, "torch"), (2048, "auto"), (8192, "auto"), (32_768, "auto")]
)
def test_peak_memory_is_at_most_twice_the_cross_entropys(rows, trained, backend):
    """Exact counts at Llama 3's size, with a teacher twice as wide. On meta tensors "auto" has no temporaries."""
    hidden, weight = (torch.empty(n, 2048, dtype=torch.bfloat16, device="meta") for n in (rows, 128_256))
    hidden.requires_grad_(), weight.requires_grad_(trained)
    target = hidden.new_empty(rows, dtype=torch.int64)
    teacher = hidden.new_empty(rows, 4096), weight.new_empty(128_256, 4096)

    def peak(loss):
        hidden.grad = weight.grad = None
        with kernels.use_backend(backend), Watch() as watch:
            loss().backward()
        return watch.peak

    def policy():
        out = kernels.linear_cross_entropy(hidden, weight, target, log_probs=True, entropy=True)
        return (out.log_probs + out.entropy).sum()

    plain = peak(lambda: kernels.linear_cross_entropy(hidden, weight, target))
    peaks = peak(policy), peak(lambda: kernels.linear_kl_divergence(hidden, weight, *teacher))
    print(f"cross entropy {plain:,} bytes, entropy {peaks[0]:,}, KL {peaks[1]:,}")
    assert max(peaks) <= 2 * plain

"""Muon as it is published, in the weights' own precision, on whole tensors that it tells apart by name."""

import torch

_FOR_ADAMW = ("embedding", "positions", "token_types", "head.", "router", "shared_gate", "_bias.")


class PlainMuon:
    def __init__(self, weights, *, lr, weight_decay, momentum=0.95, adamw_eps=1e-8, adjust_lr_fn=None):
        self.lr, self.decay, self.momentum, self.match = lr, weight_decay, momentum, bool(adjust_lr_fn)
        self.means = {
            weight: torch.zeros_like(weight)
            for name, weight in weights.items()
            if weight.ndim == 2 and not any(part in name for part in _FOR_ADAMW)
        }
        others = [weight for weight in weights.values() if weight not in self.means]
        self.adamw = torch.optim.AdamW([{"params": others}], weight_decay=weight_decay, eps=adamw_eps)

    @torch.no_grad()
    def step(self):
        self.adamw.param_groups[0]["lr"] = self.lr
        self.adamw.step()
        for weight, mean in self.means.items():
            if weight.grad is None:
                continue
            mean.lerp_(weight.grad, 1 - self.momentum)
            x = weight.grad.lerp(mean, self.momentum)
            x = x / x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            rows, columns = weight.shape
            factor = 0.2 * max(rows, columns) ** 0.5 if self.match else max(1, rows / columns) ** 0.5
            weight.mul_(1 - self.lr * self.decay).sub_(x, alpha=self.lr * factor)

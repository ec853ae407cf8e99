"""The arguments of a model call that shape its loss."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from parallel_core.errors import InputError
from parallel_core.models.teacher import Teacher
from parallel_kernels.checks import check_number
from parallel_kernels.losses import check_penalties


class LossOptions(NamedTuple):
    """As `Decoder.forward` describes them."""

    log_probs: bool = False
    entropy: bool = False
    temperature: float = 1.0
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    teacher: Teacher | None = None

    def check(self, *, has_targets: bool) -> None:
        for name, flag in (("log_probs", self.log_probs), ("entropy", self.entropy)):
            if isinstance(flag, Tensor):
                raise InputError(
                    f"{name} is a tensor, but is the model's switch for that output: True or False. Keep earlier "
                    f"results under another key, such as old_{name}."
                )
        check_number(self.temperature, what="temperature")
        check_penalties(self.label_smoothing, self.z_loss)
        if self.teacher is not None and not isinstance(self.teacher, Teacher):
            raise InputError(
                f"teacher is a {type(self.teacher).__name__}. Pass models.Teacher(model, hidden_states)."
            )
        if not has_targets:
            for name in ("log_probs", "entropy", "z_loss", "label_smoothing", "teacher"):
                if getattr(self, name):
                    raise InputError(f"{name} applies at the positions that have a target. Pass targets too.")
        unused = self.z_loss or self.label_smoothing or (self.temperature != 1 and not self.per_token())
        if unused and not self.cross_entropy_share():
            raise InputError(
                "z_loss, label_smoothing and temperature belong to the cross entropy, which a Teacher with alpha=1 "
                "leaves out. Lower alpha, or drop them. The Teacher has a temperature of its own."
            )

    def per_token(self) -> bool:
        return self.log_probs or self.entropy

    def cross_entropy_share(self) -> float:
        return 1.0 if self.teacher is None else 1 - self.teacher._alpha

    def terms(self) -> dict[str, Any]:
        """The keywords of `tp.cross_entropy` that change the loss."""
        return {
            "temperature": self.temperature,
            "z_loss": self.z_loss,
            "label_smoothing": self.label_smoothing,
        }

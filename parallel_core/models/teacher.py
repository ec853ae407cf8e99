"""What a decoder needs of another to learn from it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from parallel_core.errors import ConfigError, InputError, LayoutError
from parallel_core.lora.applying import adapters
from parallel_core.models.config import DecoderConfig
from parallel_core.models.output_layer import OutputLayer
from parallel_kernels.checks import check_fraction, check_number


class Teacher:
    """A decoder's predictions for one batch, as a student's `teacher=` argument (Hinton et al. 2015).

    The student's `loss_sum` becomes `alpha * temperature**2 * KL(teacher || student) + (1 - alpha) * cross entropy`,
    summed over the positions that have a target. The teacher gets no gradient.

    Args:
        model: A `Decoder` with the student's vocabulary, and of any width. Only its output layer is used. It has
            the student's tp ranks or tp=1, and its last stage is on the rank of the student's.
        hidden_states: `[batch, seq, hidden]`: what it returned for `hidden_states=True`. They may be on the host.
        temperature: Divides both models' logits in the KL divergence, and not in the cross entropy.
        alpha: The KL divergence's share of the loss. At 1 no cross entropy is computed.
    """

    def __init__(
        self, model: nn.Module, hidden_states: Tensor, *, temperature: float = 1.0, alpha: float = 1.0
    ) -> None:
        parts = model.modules() if isinstance(model, nn.Module) else ()
        ours: list[Any] = [part for part in parts if hasattr(type(part), "_output_layer")]
        found = [part for part in ours if isinstance(part.config, DecoderConfig)]
        if len(found) != 1 or not found[0].config.lm_head:
            raise ConfigError(
                f"A teacher is one Decoder with an output layer, and this {type(model).__name__} is not. For other "
                "models, use tensor_parallel.linear_kl_divergence."
            )
        width = found[0].config.hidden
        if not isinstance(hidden_states, Tensor) or hidden_states.shape[2:] != (width,):
            given = (
                list(hidden_states.shape)
                if isinstance(hidden_states, Tensor)
                else type(hidden_states).__name__
            )
            raise InputError(
                f"hidden_states is {given}, and must be [batch, seq, {width}]. Pass "
                "teacher(..., hidden_states=True).hidden_states."
            )
        check_number(temperature, what="temperature")
        check_fraction(alpha, what="alpha")
        self._model, self._hidden_states = found[0], hidden_states.detach()
        self._temperature, self._alpha = temperature, alpha

    def __repr__(self) -> str:
        """Ranks compare it, as they do a call's other arguments."""
        return f"Teacher({list(self._hidden_states.shape)}, temperature={self._temperature}, alpha={self._alpha})"

    def _check_fits(self, student: Any, shape: tuple[int, int]) -> None:
        """Every stage runs it, before any work."""
        model = self._model
        if self._hidden_states.shape[:2] != shape:
            raise InputError(
                f"The teacher's hidden states are for {list(self._hidden_states.shape[:2])} tokens, and the student "
                f"has {list(shape)}. Run both on the same batch."
            )
        if model is student and model.head is not None and adapters(model.head):
            raise ConfigError(
                "The model is its own teacher and its head has an adapter, so the hidden states do not tell whether "
                "the teacher's logits are with or without that. Leave the head out of lora.apply's targets, or make "
                "the teacher a model of its own."
            )
        if model.mesh.tp.size > 1 and model.mesh.tp.ranks != student.mesh.tp.ranks:
            raise LayoutError(
                f"The teacher's vocabulary is split over ranks {list(model.mesh.tp.ranks)}, and the student's over "
                f"{list(student.mesh.tp.ranks)}. Give the teacher the student's mesh, or tp=1."
            )

    def _head(self) -> OutputLayer:
        model = self._model
        if len(model._cut) - 1 not in model._stage_ids:
            raise LayoutError(
                "The student's last stage is on this rank, and the teacher's is not. Give both the same mesh and "
                "schedule, or the teacher pp=1."
            )
        return model._output_layer(model.config.hidden)

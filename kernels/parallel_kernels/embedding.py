"""The gradient of an embedding, which touches only the rows that were looked up."""

from torch import Tensor

from parallel_kernels.dispatch import Kernel


@Kernel
def embedding_gradient(grad: Tensor, ids: Tensor, rows: int, padding_row: int, overwrite: bool) -> Tensor:
    """The table whose row `i` is the sum of `grad[ids == i]`, in at least fp32 and in the same order in each run.

    `grad` is `[tokens, width]` and `ids` is flat. `padding_row`, and any id outside `range(rows)`, adds nothing.
    Without `overwrite`, `fill` adds to a table of any floating type, and rounds each row once.
    """
    return grad.new_empty(rows, grad.shape[1])

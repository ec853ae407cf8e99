"""Compares a parallel model with the same model in one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._torch import keystr, tree_flatten_with_path, tree_map_only
from parallel_core._weights.dropout import seed_dropout
from parallel_core._weights.initialization import initialize
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.randomness import Normal, derive_key, uniform
from parallel_core._weights.state import full_grads, full_state_dict, load_full_state_dict, local_grad
from parallel_core.comm.collectives import broadcast
from parallel_core.comm.differentiable import sum_partials
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import gather_values
from parallel_core.errors import ConfigError, InputError
from parallel_core.pipeline_parallel import Pipeline
from parallel_core.testing.difference import DEFAULT_TOLERANCE, difference, largest

Run = Callable[[Any, Any, Mesh], Any]


def assert_matches_single_process(
    build: Callable[[Mesh], nn.Module],
    batch: Any,
    *,
    mesh: Mesh,
    run: Run | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Collective. Raise `AssertionError` on every rank unless the layout leaves the answer unchanged.

    It builds the model on `mesh` and on a mesh of one process, gives both the weights of the second, and runs
    forward and backward. It compares the outputs, the gradients of floating-point inputs, and each rank's own
    part of every parameter's gradient, so that one wrong copy is found too. The message names the first that
    differs, and by what factor.

    If `build` returns a `Pipeline`, or one of our models at pp > 1, it runs one `step` and compares the loss,
    the metrics and the parameters' gradients. The stages must have the same logical names at both layouts.

    Args:
        build: Makes the model for a mesh. float64 gives the sharpest check.
        batch: A tensor, a tuple of arguments or a dict of keyword arguments, the same on every rank. With
            dp > 1, each data rank takes its share of dimension 0 of every tensor. For a pipeline, a list of
            microbatches, which data ranks take in turn.
        mesh: The layout to check.
        run: Called as `run(model, batch, mesh)` in place of the model, for instance to scatter and gather
            tokens. It returns tensors, in any nest of tuples and dicts, that are whole on every tp and cp
            rank. Scalars are summed over dp and cp, and the gradients of inputs over cp.
        tolerance: The error allowed, as a share of each tensor's largest magnitude. By default 1e-10 in
            float64, 1e-4 in fp32, 1e-2 in fp16 and 5e-2 in bf16.
        seed: For dropout, for a model on the meta device, and for the gradients sent into non-scalar outputs.
    """
    alone = Mesh.single(mesh.device)
    # The same data rank, so that dropout with no sample ids agrees.
    cp = mesh.cp._mesh_ranks
    alone.tp._mesh_ranks = (mesh.tp._mesh_ranks[0] - cp[mesh.cp.rank] + cp[0],)
    reference, model = (_prepare(build(layout), mesh, seed) for layout in (alone, mesh))
    weights = full_state_dict(reference)
    for tensor in weights.values():
        broadcast(tensor, mesh.world).wait()
    load_full_state_dict(reference, weights)
    load_full_state_dict(model, weights)

    dtypes = {parameter.dtype for parameter in reference.parameters()} & DEFAULT_TOLERANCE.keys()
    dtype = max(dtypes, key=DEFAULT_TOLERANCE.__getitem__, default=torch.float32)
    share = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
    if isinstance(model, Pipeline) or (mesh.pp.size > 1 and hasattr(model, "pipeline")):
        if run is not None or not isinstance(batch, list) or len(batch) < mesh.dp.size:
            raise InputError("A pipeline needs a list of microbatches, one or more a data rank, and no run=.")
        _compare_pipelines(model, reference, batch, mesh, share)
        return

    expected, expected_inputs = _forward(reference, batch, alone, run or _call)
    if not any(output.requires_grad for output in expected.values()):
        raise ConfigError(
            "No output needs a gradient, so there is nothing to check. Return tensors of the graph."
        )
    upstream = {name: _upstream(name, output, seed) for name, output in expected.items()}
    _backward(expected, upstream)

    actual, inputs = _forward(model, batch, mesh, run or _call)
    _raise_together(list(_output_faults(actual, expected, mesh, share)), mesh)
    _backward(actual, {name: _mine(grad, mesh.dp) for name, grad in upstream.items()})

    faults = list(_gradient_faults(model, full_grads(reference), mesh, share))
    for name, whole in expected_inputs.items():
        wanted, got = _grad(whole), sum_partials(_grad(inputs[name]), mesh.cp)
        if fault := difference(got, _mine(wanted, mesh.dp), share * largest(wanted)):
            faults.append(f"the gradient of input{name} {fault}")
    _raise_together(faults, mesh)


def _compare_pipelines(model: Any, reference: Any, batch: list[Any], mesh: Mesh, share: float) -> None:
    def step(module: Any, microbatches: list[Any]) -> dict[str, Tensor]:
        result = (module if isinstance(module, Pipeline) else module.pipeline()).step(microbatches)
        return {"loss": result.loss, **result.metrics}

    batch = tree_map_only(Tensor, lambda tensor: tensor.to(mesh.device), batch)
    expected, actual = step(reference, batch), step(model, batch[mesh.dp.rank :: mesh.dp.size])
    faults = [f"the metric {name} is missing" for name in expected.keys() - actual.keys()]
    for name in sorted(actual.keys() & expected.keys()):
        wanted = expected[name]
        allowed = share * largest(wanted) if wanted.is_floating_point() else 0
        if fault := difference(sum_partials(actual[name], mesh.dp_cp), wanted, allowed):
            faults.append(f"the pipeline's {name} {fault}")
    _raise_together([*faults, *_gradient_faults(model, full_grads(reference), mesh, share)], mesh)


def _prepare(model: nn.Module, mesh: Mesh, seed: int) -> nn.Module:
    if any(tensor.is_meta for tensor in model.parameters()):
        initialize(model, seed=seed, device=mesh.device)
    seed_dropout(model, seed)
    model.zero_grad()
    return model.to(mesh.device)


def _call(model: nn.Module, batch: Any, mesh: Mesh) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _mine(tensor: Tensor, dp: Group) -> Tensor:
    return tensor.tensor_split(dp.size)[dp.rank] if tensor.ndim else tensor


def _grad(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def _tensors(nest: Any) -> dict[str, Tensor]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(nest)[0] if isinstance(leaf, Tensor)}


def _forward(
    model: nn.Module, batch: Any, mesh: Mesh, run: Run
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The outputs, and the inputs that get a gradient."""
    if mesh.dp.size > 1 and len({len(tensor) for tensor in _tensors(batch).values() if tensor.ndim}) > 1:
        raise InputError("With dp > 1, every tensor of the batch needs the samples on dimension 0.")

    def local(tensor: Tensor) -> Tensor:
        return (
            _mine(tensor, mesh.dp)
            .detach()
            .to(mesh.device, copy=True)
            .requires_grad_(tensor.is_floating_point())
        )

    batch = tree_map_only(Tensor, local, batch if not isinstance(batch, Mapping) else dict(batch))
    inputs = {
        name: tensor for name, tensor in _tensors(batch).items() if tensor.requires_grad and tensor.ndim
    }
    with torch.enable_grad():
        return _tensors(run(model, batch, mesh)), inputs


def _upstream(name: str, output: Tensor, seed: int) -> Tensor:
    """Random, because equal gradients would hide a mix-up of rows and vanish in a norm or a softmax."""
    if output.ndim == 0:
        return torch.ones_like(output)
    index = torch.arange(output.numel(), device=output.device).view(output.shape)
    return Normal()(uniform(derive_key(seed, name), index)).to(output.dtype)


def _backward(outputs: dict[str, Tensor], upstream: dict[str, Tensor]) -> None:
    names = [name for name, output in outputs.items() if output.requires_grad]
    torch.autograd.backward([outputs[name] for name in names], [upstream[name] for name in names])


def _output_faults(
    actual: dict[str, Tensor], expected: dict[str, Tensor], mesh: Mesh, share: float
) -> Iterator[str]:
    if actual.keys() != expected.keys():
        yield f"the outputs are {list(actual)}, and {list(expected)} in one process"
        return
    for name, wanted in expected.items():
        got = actual[name] if wanted.ndim else sum_partials(actual[name], mesh.dp_cp)
        allowed = share * largest(wanted) if wanted.is_floating_point() else 0
        if fault := difference(got, _mine(wanted, mesh.dp), allowed):
            yield f"output{name} {fault}"


def _gradient_faults(
    model: nn.Module, expected: dict[str, Tensor], mesh: Mesh, share: float
) -> Iterator[str]:
    # Some gradients are zero but for rounding, as that of a key's bias is. Judge those by the model's scale.
    floor = 1e-2 * max(map(largest, expected.values()), default=0.0)
    for entry in held_tensors(model):
        if not isinstance(entry.tensor, nn.Parameter):
            continue
        grad = local_grad(entry, mesh)
        for box in entry.sharding.boxes:
            if entry.tensor.requires_grad != (box.name in expected):
                yield f"{box.name} is frozen in only one of the two models"
            elif entry.tensor.requires_grad:
                whole = expected[box.name]
                if fault := difference(box.view(grad), whole[box.slices], share * max(largest(whole), floor)):
                    yield f"the gradient of {box.name} {fault}"


def _raise_together(faults: list[str], mesh: Mesh) -> None:
    for rank, theirs in zip(mesh.world.ranks, gather_values(faults, mesh.world), strict=True):
        if theirs:
            others = "".join(f"\n  Also, {fault}." for fault in theirs[1:6])
            more = f"\n  And {len(theirs) - 6} more." if len(theirs) > 6 else ""
            raise AssertionError(f"On rank {rank} of {mesh}, {theirs[0]}.{others}{more}")

"""The private functions of torch that the library uses, so that a new release of torch breaks one file.

`tests/package/test_private_torch.py` tests what we rely on in each. The private attention operators are called in
`attention/kernels`, and `parallel_kernels` stands alone.
"""

from __future__ import annotations

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.utils import _python_dispatch, _pytree

from parallel_kernels import backend

T = TypeVar("T", bound=tuple[Any, ...])
F = TypeVar("F", bound=Callable[..., Any])

any_autocast = torch._C._is_any_autocast_enabled
exporting = backend.exporting
in_functional_transform = backend.in_functional_transform
functional_collectives = torch.ops._c10d_functional
scaled_mm = torch._scaled_mm
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
will_engine_execute_node = torch._C._will_engine_execute_node
resolve_process_group: Any = c10d._resolve_process_group
disable_dynamo = (
    torch._disable_dynamo
)  # `torch.compiler.disable` would import the compiler, which takes a second.
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
TorchDispatchMode = _python_dispatch.TorchDispatchMode
disable_current_modes = _python_dispatch._disable_current_modes
keystr = _pytree.keystr
tree_flatten_with_path = _pytree.tree_flatten_with_path
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
# `count_host_syncs` replaces the methods of `Tensor`, and not these.
uncounted_numpy = torch._C.TensorBase.numpy
uncounted_tolist = torch._C.TensorBase.tolist


def copy_pairs(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each pair's second tensor into its first. One odd pair would take a whole list off torch's fused path."""
    alike = defaultdict(list)
    for into, values in pairs:
        dense = into.is_contiguous() and values.is_contiguous()
        alike[into.dtype, into.device, values.dtype, values.device, dense].append((into, values))
    for batch in alike.values():
        foreach_copy_([into for into, _ in batch], [values for _, values in batch])


def in_backward() -> bool:
    """Whether autograd is running on this thread, as it is during a recomputation."""
    return torch._C._current_graph_task_id() != -1


def backward_reaches_all_leaves() -> bool:
    """Whether autograd is running on this thread, for a `backward` that names no `inputs`."""
    return in_backward() and torch.autograd._is_checkpoint_valid()


def backward_roots() -> list[Any]:
    """The nodes that the running backward pass began at.

    The engine tells only before its first node has run. So this reads the arguments of the call that is waiting for
    it, which on a GPU is in another thread.
    """
    code, nodes = torch.autograd.graph._engine_run_backward.__code__, []
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is code:
                roots = frame.f_locals[code.co_varnames[0]]
                nodes += [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    # Other threads may be in passes of their own. The engine does not count a lone root among its nodes.
    return [
        node
        for node in filter(None, nodes)
        if any(child and will_engine_execute_node(child) for child, _ in node.next_functions)
    ]


def after_backward(function: Callable[[], None]) -> None:
    """From within a backward pass, have a function called when that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def saved_tensors_hooks() -> Any:
    """The innermost pack and unpack hooks, or `None`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def inherited_modes() -> AbstractContextManager[None]:
    """A context for another thread, with this one's dispatch and function modes. They are not entered again."""
    dispatch = _python_dispatch._get_current_dispatch_mode_stack()
    function = torch.overrides._get_current_function_mode_stack()

    @contextmanager
    def entered() -> Iterator[None]:
        with ExitStack() as stack:
            for mode in dispatch:
                torch._C._push_on_torch_dispatch_stack(mode)
                stack.callback(torch._C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
            for mode in function:
                torch._C._push_on_torch_function_stack(mode)
                stack.callback(torch._C._pop_torch_function_stack)
            yield

    return entered()


def save_graph_trees() -> Callable[[], None]:
    """Returns a function that gives another thread this one's compiled CUDA graphs, as autograd's threads get."""
    local = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    if local is None:
        return lambda: None
    saved = dict(vars(local))
    return lambda: vars(local).update(saved)


def save_mode_flags() -> Callable[[], None]:
    """Returns a function that puts back the flags by which dispatch modes tell the whole process that one is open."""
    flags = vars(_python_dispatch)
    saved = {name: on for name, on in flags.items() if name.startswith("_is_in_") and isinstance(on, bool)}

    def restore() -> None:
        flags.update(saved)
        tell_compiler = getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None)
        if tell_compiler is not None:
            tell_compiler(saved["_is_in_any_mode_without_ignore_compile_internals"])

    return restore


def storage_is_shared(x: Tensor, known: int = 1) -> bool:
    """Whether more than `known` tensors, of which `x` is one, refer to the memory of `x`."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > known + 1  # `storage` counts too.


def compiler_loaded() -> bool:
    """False until someone has called `torch.compile` or the like."""
    return "torch._dynamo" in sys.modules


def may_compile() -> bool:
    """Whether this code is being compiled, or runs after a graph break, so that what it calls may be."""
    return torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def mark_dynamic(x: Tensor, dim: int) -> None:
    """Tell `torch.compile`, if it is in use, that this size will change."""
    if compiler_loaded() and not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(x, dim)


def replaced(record: T, **fields: Any) -> T:
    """A named tuple's `_replace`, whose result torch 2.11's compiler can't return."""
    names: tuple[str, ...] = type(record)._fields  # type: ignore[attr-defined]
    return type(record)(*[fields.get(name, record[index]) for index, name in enumerate(names)])


def new_fake_group(ranks: list[int], rank: int, name: Any) -> dist.ProcessGroup:
    """A group whose collectives do nothing, as global rank `rank` sees it. It needs no default group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # The import registers the back end.

    place = len(ranks), ranks.index(rank)
    made, _ = c10d._new_process_group_helper(
        *place, [], "fake", FakeStore(), name, timeout=dist.default_pg_timeout
    )
    c10d._world.pg_group_ranks[made] = {theirs: index for index, theirs in enumerate(ranks)}
    return made


def new_subgroup(
    parent: dist.ProcessGroup | None,
    name: Any,
    ranks: list[int],
    backend: str,
    timeout: timedelta | None = None,
    *,
    split: bool = False,
) -> dist.ProcessGroup:
    """A group of some of the global ranks of `parent`, or of the job. It is collective over those ranks alone.

    `new_group` needs every rank of the job or, with local synchronisation, members that have all made equally
    many groups. A name that follows from the parent's needs neither. The timeout is by default the parent's.

    With `split`, every rank of the job calls, each with its own group, or with any if it is in none. That is the one
    `ncclCommSplit` that `dist.split_group` makes, which however can't give a gloo half to the child of an NCCL group.
    """
    default: Any = dist.group.WORLD
    parent = default if parent is None else parent
    if timeout is None:
        options = getattr(parent._get_backend(parent._device_types[0]), "options", None)
        timeout = dist.default_pg_timeout if options is None else options._timeout
    indices, store = {rank: index for index, rank in enumerate(ranks)}, parent.get_group_store()
    place = len(ranks), indices.get(dist.get_rank())
    # While the default group is bound to a device, torch splits its NCCL communicator, which takes every rank.
    bound = default.bound_device_id
    default.bound_device_id = device = bound if split else None
    try:
        made, _ = c10d._new_process_group_helper(
            *place, ranks, backend, store, name, timeout=timeout, device_id=device
        )
    finally:
        default.bound_device_id = bound
    if dist.get_rank() in indices:
        c10d._world.pg_group_ranks[made] = indices
    return made


def can_split_default_group(groups: list[list[int]]) -> bool:
    """Whether it is bound to a device, and one split keeps these groups apart: NCCL knows each by a hash."""
    default: Any = dist.group.WORLD
    return bool(default.bound_device_id) and len(set(map(c10d._process_group_color, groups))) == len(groups)


def next_group_name() -> str:
    """The name that `new_group` would give next, which is then taken. It is equal on ranks that all call this."""
    return c10d._process_group_name([], use_hashed_name=False)


def gloo_barrier(group: dist.ProcessGroup) -> None:
    """A barrier between the hosts, where `dist.barrier` would choose the GPU."""
    gloo: Any = group._get_backend(torch.device("cpu"))
    gloo.barrier(dist.BarrierOptions()).wait()


def modules_run_by(*modules: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Their `modules()`, and the model of each pipeline stage among those, which is not the stage's child."""
    for module in modules:
        for part in module.modules():
            if isinstance(model := vars(part).get("model"), torch.nn.Module):
                yield model
            yield part


class Observer:
    """A forward pre-hook of this library's that changes nothing."""


def runs_plainly(module: torch.nn.Module, observers: int = 0) -> bool:
    """Whether calling a module runs its class's own `forward` and nothing else: no hook, patch or compiled form."""
    every = torch.nn.modules.module
    hooks = (
        len(module._forward_hooks)
        + len(module._forward_pre_hooks)
        + len(module._backward_hooks)
        + len(module._backward_pre_hooks)
        + len(every._global_forward_hooks)
        + len(every._global_forward_pre_hooks)
        + len(every._global_backward_hooks)
        + len(every._global_backward_pre_hooks)
    )
    patched = "forward" in module.__dict__ or is_patched(type(module), type(module).forward)
    return hooks == observers and not patched and module._compiled_call_impl is None


def runs_only_ours(module: torch.nn.Module, *others: str) -> bool:
    """Whether a module runs plainly, and its class is this library's, a container or from one of the `others`."""
    homes = ("parallel_core.", "torch.nn.modules.container", *others)
    observers = sum(isinstance(hook, Observer) for hook in module._forward_pre_hooks.values())
    return type(module).__module__.startswith(homes) and runs_plainly(module, observers)


def is_patched(kind: type, method: Any) -> bool:
    """Whether a method was written outside the package of its class. A container has no `forward` to patch."""
    home, theirs = kind.__module__, str(getattr(method, "__module__", ""))
    foreign = theirs != home and theirs.split(".")[0] != home.split(".")[0]
    return (foreign or hasattr(method, "__wrapped__")) and method is not torch.nn.Module.forward


def run_eagerly(function: F, *, callees: bool) -> F:
    """Keep `torch.compile` from starting a graph in a function, and perhaps in what it calls.

    Unlike `torch.compiler.disable`, it breaks no graph: a caller that is being compiled still traces through.
    """
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(skip, skip if callees else default)
    )
    return function


def is_fsdp_unit(module: object) -> bool:
    """It asks the class, because the wrapper of `torch.compile` forwards attributes."""
    return hasattr(type(module), "_get_fsdp_state")


def _fsdp_groups(unit: Any) -> list[Any]:
    """FSDP2's managers of a unit's parameters. torch 2.11 has one at most."""
    state = unit._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def _fsdp_tree(root: Any) -> list[Any]:
    return [group for part in root.modules() if is_fsdp_unit(part) for group in _fsdp_groups(part)]


def fsdp_initialize(root: Any) -> None:
    """Do what FSDP2 does at a root's first call. A later call takes the types anew from what is trained now."""
    root._get_fsdp_state()._lazy_init()
    for group in _fsdp_tree(root):
        group.lazy_init()


def fsdp_shards_of_gathered(root: Any) -> dict[Any, Any]:
    """For each parameter that FSDP2 puts in a module while it is gathered, the shard that an optimizer steps."""
    managed = (each for group in _fsdp_tree(root) for each in group.fsdp_params)
    return {
        each._unsharded_param: each.sharded_param for each in managed if hasattr(each, "_unsharded_param")
    }


def fsdp_shard_finders(root: Any) -> dict[Any, dict[str, Callable[[Any], Any]]]:
    """By module and attribute, a function that turns the gathered copy into its shard while its unit is idle."""

    def find(group: Any, managed: Any, held: Any) -> Any:
        gathered = held is not None and held is getattr(managed, "_unsharded_param", None)
        return managed.sharded_param if gathered and group._training_state.name == "IDLE" else held

    finders: dict[Any, dict[str, Callable[[Any], Any]]] = {}
    for group in _fsdp_tree(root):
        for managed in group.fsdp_params:
            info = managed._module_info
            names = [info.param_name, *info.shared_param_names]
            for owner, name in zip([info.module, *info.shared_modules], names, strict=True):
                finders.setdefault(owner, {})[name] = partial(find, group, managed)
    return finders


def fsdp_end_backward(root: Any) -> None:
    """What FSDP2 runs when autograd is done: each unit reduces or accumulates its gradients, as it is set to."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def fsdp_in_backward(root: Any) -> bool:
    """Whether a backward pass has begun and not ended."""
    return root._get_fsdp_state()._state_ctx.post_backward_final_callback_queued


def fsdp_save_phase(unit: Any) -> Callable[[], None]:
    """Returns a function that puts back whether a unit takes itself to be in forward, in backward or idle."""
    saved = [(each, each._training_state) for each in (unit._get_fsdp_state(), *_fsdp_groups(unit))]

    def restore() -> None:
        for each, phase in saved:
            each._training_state = phase

    return restore


def fsdp_abandon(root: Any) -> None:
    """Forget a pass that has raised, and drop the gradients that have not been reduced."""
    root._get_fsdp_state()._state_ctx.iter_forward_root = None
    for group in _fsdp_tree(root):
        group._training_state = type(group._training_state).IDLE
        _drop_grads(group.fsdp_params)


def fsdp_before_reduction(unit: Any, choose: Callable[[list[bool]], list[bool]]) -> None:
    """Have a function see which of a unit's parameters have gradients, and say which are reduced, if as zeros.

    One with no elements never is, since FSDP2 can't take it.
    """
    (group,) = _fsdp_groups(unit)
    reduce = group.post_backward

    def post_backward(*args: Any) -> None:
        if group.reduce_grads:
            known = [each for each in group.fsdp_params if hasattr(each, "_unsharded_param")]
            _drop_grads([each for each in known if not each.sharded_param.numel()])
            summed = [each.unsharded_accumulated_grad is not None for each in known]
            had = [
                old or each.unsharded_param.grad is not None for each, old in zip(known, summed, strict=True)
            ]
            for each, wanted, old in zip(known, choose(had) if known else (), summed, strict=True):
                if wanted and not old:
                    if each.unsharded_param.grad is None:
                        each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)
                    if any(summed):  # One reduction takes one type.
                        each.to_accumulated_grad_if_needed()
        reduce(*args)

    group.post_backward = post_backward


def _drop_grads(fsdp_params: list[Any]) -> None:
    for each in fsdp_params:
        each.unsharded_accumulated_grad = None
        if hasattr(each, "_unsharded_param"):
            each._unsharded_param.grad = None

"""Makes modules that know of no group right inside a block or a model whose work is split.

Where a parameter stands does not tell whether its gradient is partial: its module may gather the tokens first.
So forward runs on views of such parameters, and the autograd graph then shows what work each took part in.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.splits import Split, uses
from parallel_core._devices import HOST, capturing, gpu_generator_state, to_device
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.dtensors import is_dtensor
from parallel_core._weights.sharding import is_for_one_rank
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.comm.values import gather_values
from parallel_core.errors import ConfigError, LayoutError

T = TypeVar("T")

# These would give another answer on a share of the tokens than on all of them.
NOT_TOKEN_WISE = (nn.modules.batchnorm._BatchNorm, nn.MultiheadAttention, nn.RNNBase)
_DECLARE = (
    "If all ranks share it, wrap its module in tensor_parallel.SequenceParallel(module, group=mesh.tp). "
    "Otherwise declare it in a shardings() method."
)


class _Found(NamedTuple):
    """A module that needs attention, the name of its parameter if that is why, and whether it sums that gradient."""

    owner: nn.Module
    name: str = ""
    summed: bool = False


class Region:
    """A block, a model or another stretch of work that the ranks of a group divide.

    Args:
        group: The tensor-parallel group.
        split_tokens: Between the linears' pairs, each rank has different rows.
    """

    def __init__(self, group: Group, split_tokens: bool) -> None:
        self.group, self.split_tokens, self._running = group, split_tokens, False
        self._tried: set[type] = {nn.ModuleDict, nn.ParameterDict}  # Their random draws have been looked at.

    def has_undeclared(self, module: nn.Module) -> bool:
        """Whether `module` must be called through `run`. Inside `run` it need not."""
        if self.group.size == 1 or self._running:
            return False
        if self._summing(module):
            return True
        compiling = torch.compiler.is_compiling()
        if compiling and not self.split_tokens:
            return False  # Such a module is nearly always right as it is, and stays compiled.
        return bool(self._survey(module, (), module.training and not compiling))

    def _summing(self, module: nn.Module) -> list[_Found]:
        """Where tokens are whole: the parameters of norms and wrappers in `module`'s places that expect split ones."""
        found: list[_Found] = []
        children: Iterable[Any] = () if self.split_tokens else module._modules.values()
        for child in children:
            if isinstance(child, nn.Sequential):
                found += self._summing(child)
            elif getattr(child, "_role", "") in ("norm", "token-wise") and child.group.size > 1:
                for key, record in child.shardings().items():
                    path, _, name = key.rpartition(".")
                    owner = child.get_submodule(path)
                    if record._partial_boxes and getattr(owner._parameters.get(name), "requires_grad", False):
                        found.append(_Found(owner, name, summed=True))
        return found

    def _survey(self, module: nn.Module, spoken_for: Collection[str], draws: bool) -> list[_Found]:
        """`spoken_for` has the paths that an ancestor declares. With `draws`, modules of a new kind are found too."""
        found, kind = [], type(module)
        if hasattr(kind, "shardings"):
            records = module.shardings()  # type: ignore[operator]
            if not (self.split_tokens and is_for_one_rank(records.values())):
                if isinstance(module, DeclaredModule) and not all(n in module._parameters for n in records):
                    return []  # A parametrization computes the weight, whose record then serves for its sources.
                spoken_for = [*spoken_for, *records]
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad and name not in spoken_for:
                found.append(_Found(module, name))
        if isinstance(module, Dropout):
            found += [_Found(module)] if module._lacks_group else []
        elif draws and kind not in self._tried and not kind.__module__.startswith("parallel_core."):
            found.append(_Found(module))
        for name, child in module._modules.items():
            if child is None or (
                isinstance(child, DeclaredModule) and child._is_as_declared(self.split_tokens)
            ):
                continue
            if getattr(type(child), "_forward_in_region", None) is not type(child).forward:
                inside = [key[len(name) + 1 :] for key in spoken_for if key.startswith(f"{name}.")]
                found += self._survey(child, inside, draws)
        return found

    @_torch.disable_dynamo
    def run(
        self,
        module: nn.Module,
        function: Callable[..., T],
        *args: Any,
        gives_whole: bool = False,
        idle: Sequence[nn.Module] = (),
    ) -> T:
        """`function(*args)`, whose backward completes the gradients of the undeclared parameters of `module`.

        Args:
            module: Has all that `function` uses.
            function: Its results are split as the tokens are.
            args: Its inputs.
            gives_whole: Its results are whole in any case.
            idle: Parts of `module` that it does not use.
        """
        split: Split = "tokens" if self.split_tokens and not gives_whole else "whole"
        unused = {part for each in idle for part in each.modules()}
        found = [*self._survey(module, (), module.training), *self._summing(module)]
        found = [each for each in found if each.owner not in unused]
        for owner, name, _ in found:
            if isinstance(owner, Dropout) and not name:
                owner._join(self.group, self.split_tokens, share_key=True)
        kinds = {type(owner) for owner, name, _ in found if not name and not isinstance(owner, Dropout)}
        self._tried |= kinds
        watched = kinds and split == "whole" and not capturing() and not self.group._simulated
        before = _generator_digest() if watched else None
        named = [each for each in found if each.name and torch.is_grad_enabled()]
        self._running = True
        try:
            result = self._completing(module, named, split, function, args)
        finally:
            self._running = False
        if before is not None and before != _generator_digest():
            self._require_equal_draws(before, result, kinds)
        return result

    def _completing(
        self, module: nn.Module, found: list[_Found], split: Split, function: Callable[..., T], args: Any
    ) -> T:
        sharded = [each for each in found if is_dtensor(_parameter(each))]
        if sharded and self.split_tokens:
            raise LayoutError(
                f"{_path(module, sharded[0])} is in an FSDP2 unit of its own among split tokens, where its "
                f"gradient can't be completed. Shard the block or model around it instead. Or: {_DECLARE}"
            )
        found = [each for each in found if each not in sharded]
        if not found:
            return function(*args)
        distinct = list({id(_parameter(each)): each for each in found}.values())
        parameters = [_parameter(each) for each in distinct]
        *views, anchor = _SumParts.apply(self.group, *parameters)
        with _substituted(found, dict(zip(map(id, parameters), views, strict=True))):
            result = function(*args)
        outputs, node = [x for x in _tensors(result) if x.requires_grad], anchor.grad_fn
        summed = [i for i, each in enumerate(distinct) if each.summed]
        splits = uses(node, outputs, _tensors(args), split, self.group, summed)
        node.repeated = [i for i in summed if splits[i] == {"whole"}]
        node.partial = [
            not each.summed and self._is_partial(module, each, splits[i]) for i, each in enumerate(distinct)
        ]
        if self.split_tokens and not any(splits.values()) and outputs:
            # Other ranks' tokens may have used the parameters, and those ranks will wait for this one.
            return _torch.tree_map_only(Tensor, lambda x: x + anchor if x is outputs[0] else x, result)
        return result

    def _is_partial(self, module: nn.Module, found: _Found, splits: set[Split]) -> bool:
        if "unknown" in splits:
            problem = "runs compiled or in a reentrant checkpoint, which hides whether ranks divide its work"
        elif "whole" in splits and len(splits) > 1:
            problem = (
                "is used both on whole tensors and on split ones, so only some of its gradient is partial"
            )
        elif splits == {"features"} and _parameter(found).numel() != 1:
            problem = "works where ranks hold different features, so it may be a copy or a shard"
        elif "tokens" in splits and isinstance(found.owner, NOT_TOKEN_WISE):
            raise mixes_tokens(found.owner)
        else:
            return "whole" not in splits if splits else self.split_tokens
        raise LayoutError(f"{_path(module, found)} {problem}. {_DECLARE}")

    def _require_equal_draws(self, generators: str, result: Any, kinds: set[type]) -> None:
        sums = repr([x.detach().sum(dtype=torch.float64).item() for x in _tensors(result)])
        digests, results = zip(*gather_values([generators, sums], self.group), strict=True)
        if len(set(digests)) > 1 and len(set(results)) > 1:
            self._tried -= kinds
            raise ConfigError(
                f"One of {', '.join(sorted(kind.__name__ for kind in kinds))} drew from torch's generator, which "
                f"differs between the tensor-parallel ranks {list(self.group.ranks)}, so their copies of its "
                "result differ. Use pc.Dropout, or give those ranks the same torch.manual_seed."
            )


def mixes_tokens(module: nn.Module) -> ConfigError:
    return ConfigError(
        f"{type(module).__name__} mixes tokens, so it can't run on a share of them. Call gather_tokens before "
        "it and scatter_tokens after it instead."
    )


def _parameter(found: _Found) -> Any:
    return found.owner._parameters[found.name]


def _path(module: nn.Module, found: _Found) -> str:
    path = next(path for path, part in module.named_modules() if part is found.owner)
    return ".".join(filter(None, [type(module).__name__, path, found.name]))


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in _torch.tree_leaves(tree) if isinstance(x, Tensor)]


def _generator_digest() -> str:
    states = [state for state in (torch.get_rng_state(), gpu_generator_state()) if state is not None]
    return hashlib.sha256(_torch.uncounted_numpy(torch.cat(states)).tobytes()).hexdigest()


@contextmanager
def _substituted(found: list[_Found], views: dict[int, Any]) -> Iterator[None]:
    originals = [_parameter(each) for each in found]
    try:
        for (owner, name, _), original in zip(found, originals, strict=True):
            owner._parameters[name] = views[id(original)]
        yield
    finally:
        for (owner, name, _), original in zip(found, originals, strict=True):
            owner._parameters[name] = original


class _SumParts(torch.autograd.Function):
    """Views of parameters, and a zero. Backward sums the gradients that its `partial` names in one all-reduce.

    Those that its `repeated` names were complete on each rank, and have been summed all the same.
    """

    @staticmethod
    def forward(ctx: Any, group: Group, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.partial, ctx.repeated = group, [False] * len(parameters), []
        ctx.like = [(p.shape, p.dtype, p.device) for p in parameters]
        return *[p.view_as(p) for p in parameters], parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        results = list(grads[:-1])
        for i in ctx.repeated:
            results[i] = None if (grad := results[i]) is None else grad / ctx.group.size
        chosen = [i for i, partial in enumerate(ctx.partial) if partial]
        if not chosen:
            return None, *results
        dtype, device = torch.float32, ctx.like[chosen[0]][2]
        for i in chosen:
            dtype = torch.promote_types(dtype, ctx.like[i][1])
        sizes = [ctx.like[i][0].numel() for i in chosen]
        flat = torch.zeros(sum(sizes) + len(chosen), dtype=dtype, device=device)
        *parts, users = flat.split([*sizes, len(chosen)])
        present = [results[i] is not None for i in chosen]
        if all(present):
            users.fill_(1)
        else:
            users.copy_(to_device(torch.tensor(present, device=HOST), device))
        for i, part in zip(chosen, parts, strict=True):
            if (grad := results[i]) is not None:
                part.view(grad.shape).copy_(grad.detach().to_dense())
        *parts, users = all_reduce(flat, ctx.group).wait().split([*sizes, len(chosen)])
        # A parameter that no rank used keeps no gradient. Only a rank that did not use it has to ask.
        used = present if all(present) or flat.is_meta else users.tolist()
        for i, part, wanted in zip(chosen, parts, used, strict=True):
            results[i] = part.view(ctx.like[i][0]).to(ctx.like[i][1], copy=True) if wanted else None
        return None, *results

"""What torch ran, for tests that count operators or the memory that they make."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Operations(TorchDispatchMode):
    """Records each operator's name, arguments and result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.overloadpacket.__name__, args, result := func(*args, **(kwargs or {}))))
        return result

    def storages(self):
        results = [x for *_, result in self.seen for x in (result if isinstance(result, tuple) else [result])]
        return {x.untyped_storage(): x.element_size() for x in results if isinstance(x, torch.Tensor)}

"""Finds the parts of a network that an input reaches. Text does not reach a vision tower, for example."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from lorascope.adapters import Adapter, get_layer_index
from lorascope.adapters.names import split_tensor_key


class ModuleCoverage:
    """Records which of `modules` are called during `run_network`."""

    def __init__(self, modules: Mapping[str, nn.Module], run_network: Callable[[], object]) -> None:
        self._modules = modules
        self._called: set[str] = set()
        with torch.no_grad(), ExitStack() as hooks:
            for path, module in modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._record_call, path)))
            run_network()
        self._addresses = {address for path in self._called for address in self._list_addresses(path)}

    def is_called(self, path: str) -> bool:
        """Return True if the module was called, or is an expert that the router may choose for other input."""
        match = re.match(r"(.+)\.experts\.(expert_)?\d+\.", path)
        return path in self._called or (match is not None and match[1] in self._called)

    def list_unreached_modules(self, adapter: Adapter) -> list[str]:
        """Return the modules in which `adapter` changes something that the input did not reach."""
        paths = [
            path
            for path, update in adapter.updates.items()
            if not update.is_zero and not self.is_called(path.rpartition(".")[0] if update.parameter else path)
        ]
        paths += [path for path, _ in map(split_tensor_key, adapter.replacements) if not self._is_read(path)]
        return list(dict.fromkeys(paths))

    def _is_read(self, path: str) -> bool:
        """Return True if the module's tensors are used: by itself, by a tied module, or by its parent in a layer."""
        is_read_by_parent = get_layer_index(path) is not None and self.is_called(path.rpartition(".")[0])
        return self.is_called(path) or is_read_by_parent or bool(self._addresses & self._list_addresses(path))

    def _list_addresses(self, path: str) -> set[int]:
        module = self._modules.get(path)
        return set() if module is None else {tensor.data_ptr() for tensor in module.parameters(recurse=False)}

    def _record_call(self, path: str, *_: object) -> None:
        self._called.add(path)

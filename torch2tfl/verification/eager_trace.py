"""The source's tensor operations as they run: where each stands in the model, and which others it reads."""

import dataclasses
import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torch2tfl.errors import Problem
from torch2tfl.pytorch import locate, origin_of, pytrees
from torch2tfl.verification.reference import Reference

# These keep every value and their order, so the file has nothing to get wrong in them.
_IDLE = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
_IDLE |= {"clone", "detach", "alias", "to", "float", "type_as", "dropout"}
_TRANSPARENT = ("wrap_with_set_grad_enabled", "wrap_with_autocast")  # export's form of a `with` block


@dataclass(eq=False)
class Step:
    """One tensor that the source computed. `rearranges` if it is only its operand in another order."""

    place: Problem
    size: int
    parents: list["Step"]
    rearranges: bool = False
    readers: list["Step"] = field(default_factory=list)


class Trace(TorchFunctionMode):
    """Hands each step to `observe` with its values, and keeps none of them. State links one call to the next."""

    def __init__(self, module: torch.nn.Module, observe: Callable[[Step, Tensor], None]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._observe = observe
        self._paths = {id(submodule): path for path, submodule in module.named_modules()}
        self._makers, self._writers = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # by tensor, and by storage
        self._nodes = functools.cache(lambda graph: {node.name: node for node in graph.nodes})

    def behind(self, x: Tensor) -> list[Step]:
        """The step that made a tensor, and any that has since written to it through another view."""
        return list(dict.fromkeys([*self._makers.get(x, ()), *self._writers.get(x.untyped_storage(), ())]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _TRANSPARENT:
            at = next(i for i, arg in enumerate(args) if callable(arg))
            with self:
                return args[at](*args[at + 1 :])
        operands = _tensors((args, kwargs))
        versions = list(map(_version, operands))
        result = func(*args, **(kwargs or {}))
        written = [x for x, before in zip(operands, versions, strict=True) if _version(x) != before]
        made = [y for y in _tensors(result) if not any(y is x for x in operands)]
        if not (written or made):
            return result
        parents = list(dict.fromkeys(step for x in operands for step in self.behind(x)))
        if name in _IDLE and len(made) == 1 and made[0].is_floating_point() == operands[0].is_floating_point():
            self._makers[made[0]] = self.behind(operands[0])
            return result
        place = self._place(sys._getframe(1), name)
        for y in (*written, *made):
            is_view = any(y is not x and y.untyped_storage() is x.untyped_storage() for x in operands[:1])
            step = Step(place, y.numel(), parents, is_view and y.numel() == operands[0].numel())
            for parent in parents:
                parent.readers.append(step)
            self._makers[y] = [step]
            if any(y is x for x in written):
                self._writers[y.untyped_storage()] = [step]
            self.steps.append(step)
            self._observe(step, y.dequantize() if y.is_quantized else y)
        return result

    def _place(self, frame: FrameType, operator: str) -> Problem:
        """The module is the innermost that was called, as it is for export, and so for the file's names."""
        outside = (Reference.in_place.__code__, Reference.__call__.__code__)
        stack = list(itertools.takewhile(lambda entry: entry[0].f_code not in outside, traceback.walk_stack(frame)))
        for frame, line in stack:
            if "<eval_with_key>" in frame.f_code.co_filename:  # a program's code, where each line assigns a node
                name = linecache.getline(frame.f_code.co_filename, line).partition("=")[0].strip()
                if (node := self._nodes(frame.f_locals["self"].graph).get(name)) and "val" in node.meta:
                    place = origin_of(node).problem("")
                    return dataclasses.replace(place, operator=operator)
        called = (id(frame.f_locals["self"]) for frame, _ in stack if frame.f_code.co_name == "_call_impl")
        module = next((self._paths[one] for one in called if one in self._paths), "")
        return dataclasses.replace(locate(stack, {}), operator=operator, module=module)


def _tensors(nested: Any) -> list[Tensor]:
    return [x for x in pytrees.flatten(nested)[0] if isinstance(x, Tensor) and x.layout == torch.strided]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version

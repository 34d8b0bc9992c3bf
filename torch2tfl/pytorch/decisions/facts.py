"""What export has learnt of the numbers that come from data. What one way of a decision teaches must stay in it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from torch2tfl.pytorch.decisions.bounds import bounds_of

_CACHED = ("_inner_evaluate_expr", "_maybe_guard_rel", "guard_or_defer_runtime_assert", "constrain_symbol_range")


@dataclass(frozen=True, eq=False)
class Facts:
    replacements: dict[sympy.Symbol, Any]
    ranges: dict[sympy.Symbol, Any]
    axioms: dict[Any, Any]
    asserts: dict[Any, list[Any]]
    divisible: set[Any]
    decided: dict[Any, bool]


class Knowledge:
    """Facts about the inputs' sizes are never taken back: they are guards on the whole file."""

    def __init__(self, env: ShapeEnv) -> None:
        self.env = env
        self.decided: dict[Any, bool] = {}
        self._first_ranges: dict[sympy.Symbol, Any] = {}
        # Replays come this way again and again, and sympy is slow.
        self.open: set[tuple[Facts, Any]] = set()  # the expressions that these facts do not settle
        self._steps: dict[tuple[Facts, Any, bool], Facts] = {}
        self._from_data = functools.cache(lambda *parts: bool(free_unbacked_symbols(parts)))
        self._seen: tuple[Any, Facts] | None = None

    def assume(self, condition: Any, value: bool) -> None:
        if (step := (self.now(), condition, value)) in self._steps:
            self.restore(self._steps[step])
            return
        self.decided = self.decided | {condition: value}
        if all(symbol.is_integer for symbol in condition.free_symbols):  # of floats, NaN is neither less nor more
            self.env.guard_or_defer_runtime_assert(condition if value else sympy.Not(condition), "a decision")
        self._steps[step] = self.now()

    def bound(self, item: fx.Node, is_written: Callable[[fx.Node], bool]) -> None:
        """Export does not know that the result of `argmax` lies within the axis, nor a count within the mask."""
        if (symbol := item.meta["val"].node.expr).is_Symbol:
            low, high = bounds_of(item, is_written)
            if low > -math.inf:
                self.assume(symbol >= low, True)
            if high < math.inf:
                self.assume(symbol <= high, True)

    def now(self) -> Facts:
        """The same object for as long as nothing is learnt."""
        if self._seen is None or self._seen[0] != self._version():
            env = self.env
            for symbol, bounds in env.var_to_range.items():
                self._first_ranges.setdefault(symbol, bounds)
            asserts = {symbol: list(some) for symbol, some in env.deferred_runtime_asserts.items()}
            tables = dict(env.replacements), dict(env.var_to_range), dict(env.axioms), asserts, set(env.divisible)
            self._seen = self._version(), Facts(*tables, self.decided)
        return self._seen[1]

    def restore(self, facts: Facts) -> None:
        if facts is self.now():
            return
        env = self.env
        for table, then in ((env.replacements, facts.replacements), (env.axioms, facts.axioms)):
            kept = {key: x for key, x in table.items() if key not in then and not self._from_data(key, x)}
            table.clear()
            table.update(then | kept)
        of_inputs = {symbol: env.var_to_range[symbol] for symbol in env.backed_var_to_val if symbol in env.var_to_range}
        for ranges in (self._first_ranges, facts.ranges, of_inputs):
            env.var_to_range.update(ranges)
        env.deferred_runtime_asserts = {symbol: list(some) for symbol, some in facts.asserts.items()}
        env.divisible = facts.divisible | {one for one in env.divisible if not self._from_data(one)}
        env._version_counter += 1
        env._replacements_version_counter += 1
        env._prev_cache_key = env._get_key()
        for name in _CACHED:
            getattr(ShapeEnv, name).cache_clear()
        self.decided = facts.decided
        self._seen = self._version(), facts

    def _version(self) -> Any:
        return self.env._version_counter, len(self.env.var_to_range), id(self.decided)

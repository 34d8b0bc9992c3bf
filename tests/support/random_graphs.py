"""A seeded generator of small programs. Each step is tried in eager PyTorch, and kept only if it is well behaved."""

import random

import torch
import torch.nn.functional as F

STEPS = []


def step(function):
    """`function(rng, x, y)` returns the source of an expression or a statement over the tensors `x` and `y`."""
    STEPS.append(function)
    return function


def axis(rng, x):
    return rng.randrange(-x.ndim, x.ndim)


@step
def permute(rng, x, y):
    return f"x.permute({rng.sample(range(x.ndim), x.ndim)})"


@step
def reshape(rng, x, y):
    left, shape = x.numel(), []
    for _ in range(rng.randrange(5)):
        shape.append(rng.choice([n for n in range(1, 9) if left % n == 0]))
        left //= shape[-1]
    shape.insert(rng.randrange(len(shape) + 1), -1)
    return f"x.reshape({shape})"


@step
def view(rng, x, y):
    a, b = axis(rng, x), axis(rng, x)
    start = rng.randrange(x.shape[a])
    return rng.choice(
        [
            f"x.unsqueeze({a})",
            f"x.transpose({a}, {b}).contiguous()",
            f"x.flatten({a}, {b})",
            f"x.select({a}, {start})",
            f"x.chunk(2, {a})[-1]",
            f"x[{':, ' * (a % x.ndim)}{start}::{rng.randint(1, 3)}]",
            f"x[{':, ' * (a % x.ndim)}:-1]",
            f"x.unsqueeze({a}).expand({[2 if i == a % (x.ndim + 1) else -1 for i in range(x.ndim + 1)]})",
            f"x.diagonal(0, {a}, {b})",
        ]
    )


@step
def move(rng, x, y):
    a = axis(rng, x)
    return rng.choice(
        [
            f"torch.cat([x, x * 2, x], {a})",
            f"torch.cat([x, y], {a})",
            f"torch.stack([x] * {rng.choice([2, 7])}, {a})",
            f"x.flip({a})",
            f"x.roll(1, {a})",
            f"x.repeat_interleave(2, {a})",
            f"x.index_select({a}, torch.tensor({[rng.randrange(x.shape[a]) for _ in range(2)]}))",
            f"F.pad(x, {[rng.randint(-1, 2) for _ in range(rng.choice([2, 4]))]}, value={rng.choice([0, 1])})",
        ]
    )


@step
def combine(rng, x, y):
    constant = f"table({[rng.choice([1, size]) for size in x.shape[rng.randrange(x.ndim + 1) :]]})"
    other = rng.choice(["y", "y", constant, constant, f"x.amax({axis(rng, x)}, True)", "2", "0.5", "1", "0"])
    form = rng.choice(["x + {}", "{} - x", "x * {}", "x - {}", "x.clamp(min={})", "torch.where(x > 0.3, x, {})"])
    return form.format(other)


@step
def elementwise(rng, x, y):
    forms = ["x.relu()", "F.relu6(x)", "x.tanh()", "x.clamp(-1, 1)", "-x", "x / 3", "F.gelu(x)", "x.abs()", "x.float()"]
    whole = ["x // 3", "x % 3", "x.int()", "x.long() * 2**33 // 2**32", "x.to(torch.int16)", "x < 1", "x & 5"]
    return rng.choice(forms + ([] if x.is_floating_point() else whole * 2))


@step
def reduce(rng, x, y):
    a, keep = axis(rng, x), rng.random() < 0.5
    forms = ["x.sum({}, {})", "x.mean({}, {})", "x.amin({}, {})", "x.softmax({})", "x.cumsum({})"]
    return rng.choice(forms).format(a, keep)


@step
def layer(rng, x, y):
    out, channels, window = rng.choice([2, 4]), x.shape[min(1, x.ndim - 1)], rng.randint(1, 3)
    spatial, options = max(x.ndim - 2, 1), f"stride={rng.randint(1, 2)}, padding={rng.randint(0, window // 2)}"
    return rng.choice(
        [
            f"F.linear(x, table([{out}, {x.shape[-1]}]), table([{out}]))",
            f"x @ table([{x.shape[-1]}, {out}])",
            "x @ x.mT / 4",
            f"F.conv{spatial}d(x, table({[out, channels] + [window] * spatial}), {options})",
            f"F.conv{spatial}d(x, table({[channels, 1] + [window] * spatial}), {options}, groups={channels})",
            f"F.max_pool{spatial}d(x, {window}, {options})",
            f"F.batch_norm(x, table([{channels}]), table([{channels}]).abs() + 1)",
        ]
    )


STEPS += [layer, combine, permute]


@step
def write(rng, x, y):
    return rng.choice(["x.mul_(2)", "x.add_(y.clone())", "x.relu_()", "x[..., 0].fill_(3)", "x[-1:].neg_()"])


def table(shape):
    """A constant that depends only on its shape."""
    count = torch.Size(shape).numel()
    return (torch.arange(count) * 2.3 + count).sin().reshape(shape)


def program(seed, length=14, sizes=({},), shape=None):
    """The source of `def f(a, b, c)`, the function itself, and a maker of arguments for it.

    Each of `sizes` maps axes of `a` and `b` to lengths that the program runs with. The first is the maker's default.
    """
    rng = random.Random(seed)
    shape = shape or [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(2, 5))]

    def arguments(lengths=sizes[0]):
        sized = [lengths.get(axis, size) for axis, size in enumerate(shape)]
        return torch.randn(sized), torch.randint(-9, 9, sized), torch.randn(sized[-1])

    def compiled(lines, results):
        source = "\n    ".join(["def f(a, b, c):", "v0, v1, v2 = a.clone(), b.clone(), c.clone()", *lines, results])
        scope = {"torch": torch, "F": F, "table": table}
        exec(source, scope)
        return source, scope["f"]

    lines, example = [], arguments()
    values = list(example)
    while len(lines) < length:
        count = len(values)
        first, second = rng.choice([count - 1] * 2 * count + list(range(count))), rng.randrange(count)
        try:
            line = f"x, y = v{first}, v{second}; v{count} = {rng.choice(STEPS)(rng, values[first], values[second])}"
            function = compiled([*lines, line], f"return {', '.join(f'v{i}' for i in range(count + 1))}")[1]
            trial = function(*example)
            largest = max((function(*arguments(lengths))[-1].numel() for lengths in sizes[1:]), default=0)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):
            continue
        overlapping = "_(" in line and 0 in values[first].stride()
        if (
            0 < trial[-1].numel() < 3000
            and largest < 50_000
            and trial[-1].ndim < 8
            and trial[-1].float().abs().max() < 50
            and not overlapping
        ):
            lines, values = [*lines, line], list(trial)
    kept = sorted({len(values) - 1, *rng.sample(range(len(values)), 2)})
    return *compiled(lines, f"return {', '.join(f'v{i}' for i in kept)}"), arguments

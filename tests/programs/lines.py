"""Writes the next line of a program, to fit the arrays that NumPy holds at that point.

Every number stays a small integer, whatever its dtype, so that sums are exact in any order.
"""

import copy
import math

import numpy as np

NAMES = "abcdef"
DTYPES = ("float64", "float64", "float32", "int64", "int64", "int16")


class Writer:
    """In its lines `xp` is the namespace, `new` makes an array of one of NumPy's, and `moved` copies one."""

    def __init__(self, random, live):
        self.random, self.live = random, live

    def line(self):
        kinds = {self.creation: 2} if len(self.live) < 2 else self.kinds()
        return self.random.choices(list(kinds), list(kinds.values()))[0]()

    def kinds(self):
        return {
            self.creation: 1,
            self.view: 6,
            self.result: 5,
            self.scalar: 3,
            self.copy: 2,
            self.alias: 1,
            self.assignment: 5,
            self.in_place: 5,
        }

    def one_of(self, *options):
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def name(self, fits=lambda x: True):
        """A live name, which fits if any does."""
        return self.random.choice([name for name, x in self.live.items() if fits(x)] or list(self.live))

    def target(self):
        return self.random.choice([name for name in NAMES if name not in self.live] or NAMES)

    def array(self):
        name = self.name(lambda x: np.ndim(x))
        return name, np.shape(self.live[name])

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape)) if shape else None

    def host(self, shape, dtype=None):
        seed, dtype = self.random.randrange(1000), dtype or self.random.choice(DTYPES)
        return f"data({seed}, {tuple(shape)}, {dtype!r}, {self.random.sample(range(len(shape)), len(shape))})"

    def creation(self):
        shape = [self.one_of(1, 2, 3, 3, 4, 4, 5, 6, 9) for _ in range(self.one_of(0, 1, 1, 2, 2, 2, 2, 3, 3))]
        if self.random.random() < 0.03 and shape:
            shape[self.axis(shape)] = 0
        return f"{self.target()} = new({self.host(shape)})"

    def integer(self, length):
        """An index, as a Python integer, as a scalar that is computed, or as an array with no axes."""
        plain = str(self.random.randrange(-length, length))
        computed = f"(xp.argmax({self.name(lambda x: np.size(x))}) % {length})"
        return self.one_of(plain, plain, plain, computed, computed, f"new(np.array({plain}))", f"np.int64({plain})")

    def slice(self, length):
        start, stop = (self.one_of("", "", "", self.random.randint(-length, length)) for _ in range(2))
        return f"{start}:{stop}:{self.one_of('', '', '', 2, -1, -2, 3)}"

    def basic_parts(self, shape):
        return [self.integer(n) if n and self.random.random() < 0.3 else self.slice(n) for n in shape]

    def basic_key(self, shape):
        used = self.random.randint(0, len(shape))
        parts = self.basic_parts(shape[:used])
        if self.random.random() < 0.2:
            parts = ["...", *self.basic_parts(shape[len(shape) - used :])]
        if self.random.random() < 0.2:
            parts.insert(self.random.randint(0, len(parts)), "None")
        return ", ".join(parts) or self.one_of("...", "()")

    def indices(self, length, count):
        numbers = [self.random.randrange(-length, length) for _ in range(count if length else 0)]
        return self.one_of(f"new(np.array({numbers}, int))", f"np.array({numbers}, int)")

    def array_key(self, name, shape):
        if not shape or self.random.random() < 0.25:
            return f"{name} > {self.random.randint(-3, 3)}"
        axes = self.random.sample(range(len(shape)), self.one_of(1, 1, min(2, len(shape))))
        parts, count = self.basic_parts(shape), self.random.randint(1, 7)
        for axis in axes:
            parts[axis] = self.indices(shape[axis], count)
        if len(axes) == 1 and self.random.random() < 0.4:
            parts[axes[0]] = f"new({self.host([shape[axes[0]]])}) > 0"
        return ", ".join(parts)

    def new_shape(self, shape):
        size, lengths = math.prod(shape), []
        for _ in range(self.random.randint(0, 2)):
            lengths.append(self.random.choice([n for n in range(1, size + 1) if size % n == 0] or [1]))
            size //= lengths[-1]
        return (*lengths, size)

    def view_of(self, x, shape):
        axes = self.random.sample(range(len(shape)), len(shape))
        return self.one_of(
            *[lambda: f"{x}[{self.basic_key(shape)}]"] * 7,
            f"{x}.T",
            f"xp.permute_dims({x}, {axes})",
            f"xp.flip({x}, axis={self.axis(shape)})" if shape else f"{x}[...]",
            f"xp.moveaxis({x}, {self.axis(shape)}, {self.axis(shape)})",
            f"xp.expand_dims({x}, axis={self.random.randint(0, len(shape))})",
            f"{x}.squeeze()",
            *[lambda: f"{x}.reshape({self.new_shape(shape)})"] * 2,
            f"{x}.ravel()",
        )

    def view(self):
        x = self.name()
        shape = np.shape(self.live[x])
        wide = f"xp.broadcast_to({x}, {(2, *[n if n != 1 else 3 for n in shape])})"
        return f"{self.one_of(self.target(), x)} = {wide if self.random.random() < 0.06 else self.view_of(x, shape)}"

    def operand(self, shape):
        """Something that stretches to this shape. It may overlap whatever it is written to."""

        def fits(x):
            return np.ndim(x) <= len(shape) and all(
                n in (1, m) for n, m in zip(np.shape(x)[::-1], shape[::-1], strict=False)
            )

        for _ in range(self.one_of(0, 8, 8)):
            x = self.name()
            code = self.one_of(x, lambda x=x: self.view_of(x, np.shape(self.live[x])))
            if (found := self.attempt(code)) is not None and fits(found):
                return code
        stretched = [self.one_of(n, n, n, 1) for n in shape[self.one_of(0, 0, 1) :]]
        return self.one_of(
            str(self.random.randint(-3, 3)), self.host(stretched, "int16"), f"new({self.host(stretched)})"
        )

    def attempt(self, code):
        try:
            return eval(code, {**NUMPY, **self.live})
        except (ValueError, TypeError, IndexError, ZeroDivisionError):
            return None

    def result(self):
        x, shape = self.array()
        axis, other = self.axis(shape), self.operand(shape)
        options = f"axis={axis}, keepdims={self.one_of(False, False, True)}"
        code = self.one_of(
            f"{x} {self.one_of('+', '-')} {other}",
            f"({x} * {other}) % 7",
            f"xp.where({x} > 0, {x}, {other})",
            f"xp.maximum({x}, {other})",
            f"xp.{self.one_of('sum', 'sum', 'max', 'min', 'argmax', 'argmin', 'count_nonzero')}({x}, {options})",
            f"xp.cumulative_sum({x}, axis={axis}) % 9",
            f"xp.{self.one_of('sort', 'argsort')}({x}, axis={axis}, stable=True)",
            f"xp.{self.one_of('concat', 'stack')}([{x}, {x}[::-1]], axis={axis})",
            f"xp.roll({x}, {self.random.randint(-4, 4)}, axis={axis})",
            f"xp.diff({x}, axis={axis})",
            f"xp.repeat({x}, 2, axis={axis})",
            f"({x} @ new({self.host([*shape[-1:], self.random.randint(1, 4)])})) % 11",
            f"({x}.mT @ {x}) % 11",
            f"xp.unique_counts({x})[{self.one_of(0, 1)}]",
            f"xp.nonzero({x})[{axis}]",
            f"xp.zeros_like({x})",
            *[lambda: f"{x}[{self.array_key(x, shape)}]"] * 4,
        )
        return f"{self.target()} = {code}"

    def scalar(self):
        x, shape = self.array()
        element = f"{x}[{', '.join(self.integer(n or 1) for n in shape) or '()'}]"
        return f"{self.target()} = {self.one_of(element, element, f'{x}.sum() % 13', f'{x}.max()', f'{x}.argmin()')}"

    def copy(self):
        x = self.name()
        copies = f"{x}.copy()", f"{x}.flatten()", f"{x}.astype({self.random.choice(DTYPES)!r})", f"moved({x})"
        return f"{self.target()} = {self.one_of(*copies, f'copy.copy({x})', f'xp.asarray({x})')}"

    def alias(self):
        return self.one_of(f"{self.target()} = {self.name()}", f"{self.target()} = {self.name()}", f"del {self.name()}")

    def selection(self):
        x, shape = self.array()
        code = f"{x}[{self.array_key(x, shape) if self.random.random() < 0.3 else self.basic_key(shape)}]"
        if self.random.random() < 0.3 and np.ndim(first := self.attempt(code)):
            code = f"{code}[{self.basic_key(first.shape)}]"
        return code, np.shape(self.attempt(code))

    def assignment(self):
        x, shape = self.array()
        if shape and shape[0] and self.random.random() < 0.08:
            first, second = (f"{x}[{self.integer(shape[0])}]" for _ in range(2))
            return f"{first}, {second} = {second}, {first}"
        if self.random.random() < 0.05:
            return self.one_of(f"{x}.sort(axis={self.axis(shape)})", f"{x}.fill(2)" if shape else f"{x} += 2")
        code, shape = self.selection()
        # Through a mask, NumPy may read elements that it has just written.
        return f"{code} = copy.copy({self.operand(shape)})" if " > " in code else f"{code} = {self.operand(shape)}"

    def in_place(self):
        x = self.name()
        code, shape = self.one_of((x, np.shape(self.live[x])), self.selection)
        return f"{code} {self.one_of(*[f'{sign}= {self.operand(shape)}' for sign in '++-'], '*= -2', '%= 5', '//= 2')}"


def data(seed, shape, dtype, order):
    """Small integers, with the axes lying in memory in the given order."""
    core = np.random.default_rng(seed).integers(-5, 6, [shape[axis] for axis in order]).astype(dtype)
    return core.transpose(np.argsort(order)) if shape else core


def _moved(x):
    return x.copy("K")


HOST = {"np": np, "copy": copy, "data": data}
NUMPY = {**HOST, "xp": np, "new": _moved, "moved": _moved}

"""Plants one fault at one op of a program, and knows that op's line without asking torchsan.

A dispatch mode counts the ops. It lies above torchsan's, which therefore sees only that the chosen
op was called, and what it gave.
"""

import contextlib
import itertools
import math
import random
import re
import traceback
from typing import NamedTuple

import architectures
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

UNSEEN = "<planter>"
BAD_ID = 1_000_003
IDS = {
    "embedding": 1,
    "gather": 2,
    "index": 1,
    "index_add": 2,
    "index_put": 1,
    "index_select": 2,
    "nll_loss_forward": 1,
    "scatter": 2,
    "scatter_add": 2,
    "scatter_reduce": 2,
}
"""Which argument holds an op's ids."""
FINITE_OPERANDS = (3e38, -1.0, 0.0, 1e-45)
"""One of these in every float operand makes most arithmetic overflow, or leave its domain."""
COMPUTES_NOTHING = re.compile(
    r"copy|clone|view|empty|zero|ones|full|fill|fresh|scalar|arange|^cat$|stack|where|pad|^index$"
    r"|select|slice|gather|^embedding$|^scatter$|put|repeat|flip|roll|^tri[lu]$|sort|topk|^set$"
)
"""These write constants or move values, so no NaN is produced in them."""


class Spot(NamedTuple):
    number: int
    op: str
    phase: str
    lines: tuple[tuple[str, int], ...]
    """See `way_to_op`. For a backward op, those of its forward op."""
    takes_ids: bool
    computes: bool


class NotPlanted(Exception):
    """This op cannot be given this kind of fault."""


def way_to_op(stack):
    """Of a stack, innermost first: the lines outside torch, up to the one that calls the model."""
    way = []
    for file, line in stack:
        if "/torch/" not in file and file not in (__file__, UNSEEN):
            way.append((file, line))
        if file == architectures.__file__:
            return tuple(way)
    return ()


def as_generated(function):
    """As the user's own code, the planter would be the line of every finding."""
    function.__code__ = function.__code__.replace(co_filename=UNSEEN)
    return function


def _name(op):
    return op.overloadpacket.__name__.removesuffix("_")


def _floats(tree):
    tensors = (each for each in tree_leaves(tree) if isinstance(each, Tensor))
    return [each for each in tensors if each.is_floating_point() and each.numel()]


def _ids(op, args):
    held = tree_leaves(args[IDS[_name(op)]]) if _name(op) in IDS else ()
    return next((t for t in held if t is not None and t.dtype is torch.long and t.numel()), None)


class Survey(TorchDispatchMode):
    """Lists the ops. Run it in anomaly mode, which keeps the forward stack of each backward op."""

    def __init__(self):
        super().__init__()
        self.spots = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if node := torch._C._current_autograd_node():
            text = "".join(reversed(node.metadata.get("traceback_", ())))
            stack = [(file, int(n)) for file, n in re.findall(r'File "(.*)", line (\d+)', text)]
        else:
            stack = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(None)]
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        moves = is_view or COMPUTES_NOTHING.search(_name(op))
        spot = Spot(
            number=len(self.spots),
            op=str(op),
            phase="backward" if node else "forward",
            lines=way_to_op(stack),
            takes_ids=not node and _ids(op, args) is not None,
            computes=bool(_floats(args) and _floats(result) and not moves),
        )
        self.spots.append(spot)
        return result


class Planter(TorchDispatchMode):
    def __init__(self, spot, fault, seed):
        super().__init__()
        self._spot, self._fault, self._chance = spot, fault, random.Random(seed)
        self._numbers = itertools.count()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    @as_generated
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if next(self._numbers) != self._spot.number:
            return op(*args, **kwargs)
        assert str(op) == self._spot.op, "the program did not run the same ops again"
        with contextlib.ExitStack() as undo:
            with _disable_current_modes(), torch.random.fork_rng():
                args = self._fault(op, args, kwargs, self._chance, undo)
            return op(*args, **kwargs)


def bad_id(op, args, kwargs, chance, undo):
    """One of the op's ids is far too large."""
    ids = _ids(op, args)
    bad = ids.clone(memory_format=torch.contiguous_format)
    bad.view(-1)[chance.randrange(bad.numel())] = BAD_ID
    return tree_map(lambda leaf: bad if leaf is ids else leaf, args)


def bad_operands(op, args, kwargs, chance, undo):
    """The real kernel gets finite operands from which it computes an Inf or a NaN."""

    def filled(value):
        return tree_map(lambda leaf: torch.full_like(leaf, value) if _floats(leaf) else leaf, args)

    for value in chance.sample(FINITE_OPERANDS, len(FINITE_OPERANDS)):
        if not _floats(op(*filled(value), **kwargs))[0].isfinite().all():
            first, *rest = filled(value)
            return args[0].copy_(first) if op._schema.is_mutable else first, *rest
    raise NotPlanted


def bad_kernel(op, args, kwargs, chance, undo):
    """For this one call the op's CPU kernel leaves a NaN in its result, as a faulty chip might."""
    result = op(*tree_map(lambda leaf: leaf.clone() if _floats(leaf) else leaf, args), **kwargs)
    first = _floats(result)[0]
    first[tuple(map(chance.randrange, first.shape))] = math.nan

    sound, calls = torch.library.get_kernel(op, "CPU"), itertools.count()

    def kernel(keys, *args, **kwargs):
        if next(calls):
            return sound.call_boxed(keys, *args, **kwargs)
        return args[0].copy_(result) if op._schema.is_mutable else result

    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    library.impl(op, kernel, "CPU", with_keyset=True, allow_override=True)
    return args


def reaches_sink(plain):
    """Kept out of the files on the program's stack: one that tests for NaN is judged gently."""
    if isinstance(plain, Exception):
        return True
    model, (loss,) = plain
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return not (math.isfinite(loss) and all(each.isfinite().all() for each in gradients))

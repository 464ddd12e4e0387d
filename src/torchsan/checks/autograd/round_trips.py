"""Links a tensor that is made from Python or NumPy numbers to the tensors that these were read from."""

from collections import Counter, deque
from typing import NamedTuple

from torch import Tensor

from torchsan._compat import autograd, dispatch
from torchsan._compat.tensors import is_plain
from torchsan.checks.autograd.kinds import Cut, Marks, merged
from torchsan.checks.autograd.reach import Reach
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site

MOST_NUMBERS = 256
SMALL_WEIGHT = 16


class Read(NamedTuple):
    """Numbers that had a graph have left PyTorch."""

    value: float | None
    """None for an array or a list."""
    site: Site
    cuts: Marks
    node: int | None = None


class _Scalars(NamedTuple):
    """`torch.tensor([a, b])` reads `a` and `b` with no op, so only their values can tell."""

    values: Tensor
    site: Site | None
    weights: int


def _in_one_function(one: Site | None, other: Site) -> bool:
    here, there = one and one.location, other.location
    return bool(here and there and (here.file, here.function) == (there.file, there.function))


class RoundTrips:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.reads: deque[Read] = deque(maxlen=MOST_NUMBERS)
        """Since the last backward pass."""
        self._values: Counter[float | None] = Counter()
        """Of `reads`, so that a new tensor need not be compared with each."""
        self._scalars: deque[_Scalars] = deque(maxlen=MOST_NUMBERS)
        self._first_node = autograd.next_sequence_number()

    def note_read(self, read: Read) -> None:
        if len(self.reads) == MOST_NUMBERS:
            oldest = self.reads[0].value
            self._values[oldest] -= 1
            if not self._values[oldest]:
                del self._values[oldest]
        self.reads.append(read)
        self._values[read.value] += 1

    def start_anew(self) -> None:
        self.reads.clear()
        self._values.clear()
        self._scalars.clear()
        self._first_node = autograd.next_sequence_number()

    def forget_scalars(self) -> None:
        self._scalars.clear()

    def note_scalar(self, result: Tensor, site: Site, weights: int) -> None:
        self._scalars.append(_Scalars(result.detach(), site, weights))

    def note_weights(self, weights: list[Tensor], reach: Reach) -> None:
        for weight in weights:
            if weight.numel() <= SMALL_WEIGHT and dispatch.stored_values(weight) is weight:
                self._scalars.append(_Scalars(weight.detach(), None, reach.bit(weight)))

    def cuts_of(self, tensor: Tensor, site: Site) -> Marks:
        is_small = tensor.numel() <= MOST_NUMBERS
        if is_small and (self.reads or self._scalars) and tensor.is_cpu and is_plain(tensor):
            values = set(dispatch.tolist(tensor.flatten()))
            if cuts := self._by_value(values, site):
                return cuts
            if all(map(float.is_integer, values)):
                return self._guess(site)
        for read in reversed(self.reads):
            if _in_one_function(read.site, site):
                # A number that has changed on the way may as well be another one.
                is_sure = read.value is None
                return read.cuts if is_sure else tuple(c._replace(weights=0) for c in read.cuts)
        return self._guess(site) if is_small or self.reads else ()

    def _guess(self, site: Site) -> Marks:
        has_begun = autograd.next_sequence_number() > self._first_node
        return (Cut("guess", site),) if has_begun and self._monitor.batches.pinned is None else ()

    def _by_value(self, values: set[float], site: Site) -> Marks:
        # A whole number may well be equal by chance.
        telling = {value for value in values if not value.is_integer()}
        reads = () if self._values.keys().isdisjoint(telling) else self.reads
        cuts = [cut for read in reads if read.value in telling for cut in read.cuts]
        for scalars in () if cuts else self._scalars:
            own = set(dispatch.tolist(scalars.values.flatten()))
            cut = Cut("number", site, "", scalars.site, scalars.weights)
            if own & telling:
                cuts.append(cut._replace(step=self._monitor.session.step))
            elif own <= values and len(values) > 1 and _in_one_function(scalars.site, site):
                cuts.append(cut)  # As in a rotation by 0. With no step, it is no term of the loss.
        return merged(cuts)

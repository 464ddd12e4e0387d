"""The state of the random generators, for code that torchsan runs a second time."""

import contextlib
import io
import pickle
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat import hooks


class RandomState(NamedTuple):
    generators: list[tuple[Any, Tensor]]
    python: Any
    numpy: Any

    @staticmethod
    def now(with_others: bool = True) -> "RandomState":
        states = [(g, g.get_state()) for g in (torch.default_generator, *hooks.device_generators())]
        if not with_others:
            return RandomState(states, None, None)
        numpy = sys.modules.get("numpy.random")
        return RandomState(states, random.getstate(), numpy and numpy.get_state(legacy=False))

    def others_have_moved(self) -> bool:
        now = RandomState.now()
        return now.python != self.python or pickle.dumps(now.numpy) != pickle.dumps(self.numpy)

    def restore(self) -> None:
        for generator, state in self.generators:
            generator.set_state(state)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Put the random numbers back afterwards. The program has printed and warned once already."""
    state = RandomState.now()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        state.restore()

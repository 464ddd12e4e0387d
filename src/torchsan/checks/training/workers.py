"""DataLoader workers that hand out equal batches, or draw equal random numbers."""

import contextlib
import hashlib
import json
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchsan import files
from torchsan._compat import training
from torchsan._compat.tensors import tensors_in
from torchsan.checks.training.run import Run
from torchsan.checks.training.values import checksum
from torchsan.core import events, places
from torchsan.core.batches import Epoch
from torchsan.core.identity import ByIdentity
from torchsan.core.monitor import active
from torchsan.core.patches import patched
from torchsan.core.reporter import Draft

CODE = "repeated-data"
DEPTH, MOST_ITEMS = 4, 32
"""How far generators are looked for in a dataset."""

_fetchers: ByIdentity[bool] = ByIdentity()


def _patch(undo: ExitStack) -> None:
    # Workers may share a stream on purpose and each keep a part, so only datasets with indices.
    undo.enter_context(patched(training.map_fetcher(), "fetch", _fetch))


def _fetch(fetch: Callable[..., Any]) -> Callable[..., Any]:
    """A worker leaves a note of the generators that its first batch drew from."""

    def noticed(fetcher: Any, indices: Any) -> Any:
        worker = get_worker_info()
        if worker is None or _fetchers.get(fetcher) or not (monitor := active()):
            return fetch(fetcher, indices)
        _fetchers.set(fetcher, True)
        before = []
        with monitor.checking():
            before = [(name, each, _state(each)) for name, each in _generators(fetcher)]
        batch = fetch(fetcher, indices)
        with monitor.checking(), contextlib.suppress(OSError):
            used = {name: old + new for name, each, old in before if (new := _state(each)) != old}
            if used:
                name = f"{worker.seed - worker.id}.{worker.id}.random"
                files.write_text(monitor.session.spool.file(name), json.dumps(used))
        return batch

    return noticed


def _kinds() -> tuple[type, ...]:
    numpy: Any = sys.modules.get("numpy.random")
    return (
        random.Random,
        torch.Generator,
        *((numpy.Generator, numpy.RandomState) if numpy else ()),
    )


def _generators(fetcher: Any) -> Iterator[tuple[str, Any]]:
    """The global ones, and those that the dataset or the user's modules around it can reach."""
    yield "torch's global generator", torch.default_generator
    yield "`random`", random
    if numpy := sys.modules.get("numpy.random"):
        yield "`np.random`", numpy
    kinds, seen = _kinds(), set()
    level = [("dataset", fetcher.dataset), ("collate_fn", fetcher.collate_fn)]
    for _ in range(DEPTH + 1):
        level, current = [], level
        for path, value in current:
            if id(value) not in seen:
                seen.add(id(value))
                if issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom):
                    yield f"`{path}`", value
                else:
                    level += _parts(path, value, kinds)


def _parts(path: str, value: Any, kinds: tuple[type, ...]) -> list[tuple[str, Any]]:
    if type(value) in (list, tuple):
        return [(f"{path}[{n}]", item) for n, item in enumerate(value[:MOST_ITEMS])]
    own = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    if type(own) is not dict or isinstance(value, type(sys)):
        return []
    parts = [(f"{path}.{name}", item) for name, item in own.items()]
    home = sys.modules.get(getattr(value, "__module__", ""))
    if home is not None and not places.is_library(getattr(home, "__file__", None) or "<stdin>"):
        around = {**vars(home), **vars(type(value))}
        parts += [(name, item) for name, item in around.items() if issubclass(type(item), kinds)]
    return parts


def _state(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        state = bytes(generator.get_state().tolist())
    elif hasattr(generator, "bit_generator") and not hasattr(generator, "get_state"):
        state = pickle.dumps(generator.bit_generator.state)
    else:
        state = pickle.dumps((getattr(generator, "getstate", None) or generator.get_state)())
    return hashlib.sha1(state, usedforsecurity=False).hexdigest()


class Workers:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._sums: ByIdentity[list[object]] = ByIdentity()
        self._earlier: ByIdentity[tuple[int, dict[str, str]]] = ByIdentity()
        """By dataset: the loader's seed, and what its first worker drew, in an earlier epoch."""
        self._waiting: tuple[Epoch, Draft] | None = None
        run.monitor.share(_patch)
        run.monitor.events.subscribe(events.BatchFetched, self._fetched)
        run.monitor.events.subscribe(events.BackwardEnded, self._after_backward)

    def _fetched(self, event: events.BatchFetched) -> None:
        epoch = self._run.monitor.batches.epoch
        if epoch is None or epoch.fetched > 2 * epoch.loader.workers:
            return
        if isinstance(event.dataset, IterableDataset):
            self._compare_batches(epoch, event.batch)
        elif epoch.fetched == epoch.loader.workers and (draft := self._compare_draws(epoch, event)):
            self._waiting = epoch, draft

    def _after_backward(self, event: object) -> None:
        """A validation set may be meant to have the same noise each time."""
        if self._waiting is not None:
            (epoch, draft), self._waiting = self._waiting, None
            if epoch is self._run.monitor.batches.epoch:
                self._run.send(draft)

    def _compare_batches(self, epoch: Epoch, batch: Any) -> None:
        run, workers = self._run, epoch.loader.workers
        sums = self._sums.get(epoch) or self._sums.set(epoch, [])
        sums.append(tuple(map(checksum, tensors_in(batch))))
        # Two rounds, which differ: a dataset of one batch repeats with any number of workers.
        if workers < 2 or len(sums) < 2 * workers or sums[0] == sums[workers]:
            return
        if len(set(sums[:workers])) == len(set(sums[workers:])) == 1:
            message = (
                f"the {workers} DataLoader workers hand out equal batches, so each sample comes "
                f"{workers} times an epoch"
            )
            hint = (
                "each worker runs `__iter__` on its own copy of the dataset: split the data, or "
                "seed the generator, by the `id` and `num_workers` of `get_worker_info()`"
            )
            run.send(run.draft(CODE, message, hint, count=workers))

    def _compare_draws(self, epoch: Epoch, event: events.BatchFetched) -> Draft | None:
        run, (workers, seed, _) = self._run, epoch.loader
        draws = []
        for file in sorted(run.monitor.session.spool.folder.glob(f"{seed}.*.random")):
            with contextlib.suppress(OSError):  # Another rank with the same seed may have taken it.
                draws.append(json.loads(file.read_text(encoding="utf-8")))
                file.unlink()
        if len(draws) < workers:
            return None
        shared = [
            name for name, states in draws[0].items() if all(d.get(name) == states for d in draws)
        ]
        earlier = self._earlier.get(event.dataset)
        old_seed, old = earlier or (seed, {})
        with contextlib.suppress(TypeError):  # A list takes no weak reference.
            self._earlier.set(event.dataset, (seed, draws[0]))
        again = [name for name, states in draws[0].items() if old.get(name) == states]
        if workers > 1 and shared:
            name = shared[0]
            message = f"the {workers} DataLoader workers draw the same random numbers from {name}"
        elif again and old_seed != seed:
            name = again[0]
            message = f"a DataLoader worker draws the same random numbers from {name} in each epoch"
        else:
            return None
        hint = (
            f"each worker starts with its own copy of {name}: in a `worker_init_fn`, seed it with "
            "`get_worker_info().seed % 2**32`, which differs by worker and by epoch"
        )
        return run.draft(CODE, message, hint, count=workers)

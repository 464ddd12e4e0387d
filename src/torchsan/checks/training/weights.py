"""Weights that get gradients and never move: no optimizer holds them, or they are made anew."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan._compat import dispatch, graphs
from torchsan._compat.modules import modules_of, parameters_of
from torchsan.checks.training.graphs import Graphs, Node
from torchsan.checks.training.run import Known, Run, listed
from torchsan.checks.training.values import any_nonzero, checksum, has_gradient
from torchsan.core import events, optimizers, places
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Severity

CODE = "untrained-weights"
PATIENCE = 20
"""Updates in which a parameter has a gradient and does not move."""
TIMES_REMADE = 4
MOST_ASKS = 3
LONGEST_STAGE = 2000
"""Updates for which weights that were left out may still wait for their turn."""


@dataclass
class _Outsider:
    """A parameter in a backward pass that no optimizer holds."""

    parameter: weakref.ref[Tensor]
    checksum: object
    made_at: Site | None
    shape: tuple[int, ...]
    is_in_forward: bool
    is_copy: bool
    """It has its values from an optimizer's parameter, as in meta-learning."""
    is_uniform: bool
    """All its values are equal."""
    steps: int = 0


@dataclass
class _LeftOut:
    """Weights that a later stage of the training may yet move."""

    found: Draft
    checksums: list[tuple[weakref.ref[Tensor], object]]
    since: int

    def draft(self) -> Draft:
        return self.found


class Outsiders:
    def __init__(self, run: Run, walks: Graphs) -> None:
        self._run = run
        self._walks = walks
        self._followed: dict[int, _Outsider] = {}
        self._judged = run.monitor.tags.declare("outsider judged")
        self._frozen: set[int] = set()
        self._new: list[_Outsider] = []
        self._last_checksums: set[object] = set()
        self._asks = self._fresh_steps = self._empty_updates = self._updates = 0
        self._some_moved = self._waits = False
        walks.readers.append(self._read)
        run.monitor.events.subscribe(events.UpdateStarts, self._before_update)

    def _parameters(self) -> list[Tensor]:
        known = self._run.optimizers.items()
        return [p for optimizer, _ in known for p in optimizers.parameters(optimizer)]

    def _held(self) -> set[int]:
        return set(map(id, self._parameters()))

    def _read(self, nodes: list[Node]) -> None:
        held, monitor = self._held(), self._run.monitor
        originals: set[int] | None = None
        for leaf in graphs.leaves_of(nodes) if held else ():
            if id(leaf) in held or type(leaf) is not nn.Parameter or self._judged.get(leaf):
                continue
            known = self._followed.get(id(leaf))
            if (known is None or known.parameter() is not leaf) and (total := checksum(leaf)):
                site = monitor.origins.site_of(leaf)
                # A module that is still running may be training the parameter by itself.
                running = monitor.sites.live().modules
                inside = site is not None and any(m not in running for m in site.modules)
                # A copy keeps the origin of its values.
                originals = originals or {id(monitor.origins.makers(p)) for p in self._parameters()}
                is_copy = id(monitor.origins.makers(leaf)) in originals
                is_uniform = _is_uniform(leaf)
                new = _Outsider(
                    weakref.ref(leaf), total, site, tuple(leaf.shape), inside, is_copy, is_uniform
                )
                self._followed[id(leaf)] = new
                self._new.append(new)

    def _before_update(self, event: events.UpdateStarts) -> None:
        run, optimizer = self._run, event.optimizer
        if run.looks and not self._updates:
            every = (p for model in run.models() for p in parameters_of(model))
            self._frozen = {id(p) for p in every if not p.requires_grad}
        self._updates += 1
        if self._waits and run.looks:
            self._look_at_left_out()
        if not self._followed:
            return
        self._empty_updates = 0 if has_gradient(optimizer) else self._empty_updates + 1
        self._count_new(optimizer)
        due = []
        for key, outsider in list(self._followed.items()):
            parameter = outsider.parameter()
            if parameter is None or parameter.grad is None:
                outsider.steps -= parameter is not None
                if parameter is None or outsider.steps < -PATIENCE:
                    del self._followed[key]
            elif (steps := outsider.steps + 1) < PATIENCE:
                outsider.steps = steps
            else:
                due.append(parameter)
        if due:
            self._judge(optimizer, due)

    def _look_at_left_out(self) -> None:
        run, reporter = self._run, self._run.monitor.reporter
        waiting, held = reporter.all_held(_LeftOut), self._held()
        self._waits = bool(waiting)
        for key, left in waiting.items():
            alive = [(p, total) for ref, total in left.checksums if (p := ref()) is not None]
            has_moved = any(checksum(p) != total for p, total in alive[:1] + alive[-1:])
            if has_moved or any(id(p) in held for p, _ in alive):
                reporter.dismiss(key)
            elif self._updates - left.since >= LONGEST_STAGE:
                reporter.dismiss(key)
                run.send(left.found)

    def _count_new(self, optimizer: Optimizer) -> None:
        """Parameters that one line makes in step after step."""
        run, (new, self._new) = self._run, (self._new, [])
        self._fresh_steps = self._fresh_steps + 1 if new else 0
        earlier, self._last_checksums = self._last_checksums, {each.checksum for each in new}
        if not new:
            return
        if self._fresh_steps <= TIMES_REMADE + 2:
            self._walks.want(2)
        if (
            self._fresh_steps >= TIMES_REMADE - 1
            and new[0].made_at is None
            and self._asks < MOST_ASKS
        ):
            self._asks, run.wants_ops = self._asks + 1, True
        unused = {tuple(p.shape) for p in optimizers.parameters(optimizer) if p.grad is None}
        for outsider in new:
            site = outsider.made_at
            if site is None or site.location is None or self._fresh_steps < TIMES_REMADE:
                continue
            # Values that are set by hand, alike each time, are a fixed filter or table.
            is_fixed = outsider.checksum in earlier and not outsider.is_uniform
            is_to_learn = (outsider.is_in_forward or _is_in_layer(site)) and not is_fixed
            if (is_to_learn or outsider.shape in unused) and _is_as_made(run, outsider):
                self._report_remade(outsider, run.of(optimizer))
                return

    def _report_remade(self, outsider: _Outsider, known: Known) -> None:
        run = self._run
        run.send(
            run.draft(
                "parameter-remade",
                f"a parameter of shape {list(outsider.shape)} has been made anew in each of the "
                f"last {self._fresh_steps} steps, so {known.words} does not hold it and it learns "
                "nothing",
                "make it once, in `__init__`, before the optimizer; change it only in place, and "
                "use a lazy layer such as `nn.LazyLinear` if its size is not known yet",
                outsider.made_at,
                ("the optimizer was made at", known.made_at),
                steps=self._fresh_steps,
            )
        )

    def _judge(self, optimizer: Optimizer, due: list[Tensor]) -> None:
        run, held = self._run, self._held()
        outsiders = {id(p): self._followed.pop(id(p)) for p in due}
        still = [p for p in due if checksum(p) == outsiders[id(p)].checksum]
        self._some_moved |= len(still) < len(due)
        holds_others = self._empty_updates >= PATIENCE
        for parameter in due:
            self._judged.set(parameter, True)
        # Behind float32 master weights, a 16-bit one may not move for a long time.
        still = [
            p
            for p in still
            if id(p) not in held
            and (holds_others or not run.trained.get(p))
            and (p.element_size() >= 4 or not self._some_moved)
            and any_nonzero([p.grad])
        ]
        if not holds_others:
            fixed = _of_fixed_models(run, held) - self._frozen
            still = [p for p in still if id(p) not in fixed]
        meant = set() if holds_others else self._look_frozen_on_purpose(held) - self._frozen
        forgotten = [p for p in still if id(p) not in meant]
        if chosen := forgotten or still:
            severity: Severity = "warning" if forgotten else "note"
            draft = self._draft(
                run.of(optimizer), {id(p): outsiders[id(p)] for p in chosen}, holds_others, severity
            )
            own = optimizers.parameters(optimizer)
            is_replaced = any(p.requires_grad and p.grad is None for p in own)
            if holds_others or is_replaced or _in_plain_containers(run, set(map(id, chosen))):
                run.send(draft)
            elif not run.is_silenced(draft):
                checksums = [(weakref.ref(p), outsiders[id(p)].checksum) for p in chosen]
                left, self._waits = _LeftOut(draft, checksums, self._updates), True
                run.monitor.reporter.hold((_LeftOut, draft.site.line, severity), left, "end")

    def _look_frozen_on_purpose(self, held: set[int]) -> set[int]:
        """Weights from a checkpoint, and those of a second model like the trained one."""
        run = self._run
        meant: set[int] = set()
        parts = [part for model in run.models() for part in modules_of(model)]
        for part in filter(run.is_loaded, parts):
            meant.update(map(id, parameters_of(part, recurse=False)))
        models = run.models()
        trained = [_layout(m) for m in models if not held.isdisjoint(map(id, parameters_of(m)))]
        for model in models:
            if held.isdisjoint(map(id, parameters_of(model))) and _layout(model) in trained:
                meant.update(map(id, parameters_of(model)))
        return meant

    def _draft(
        self,
        known: Known,
        still: dict[int, _Outsider],
        holds_others: bool,
        severity: Severity,
    ) -> Draft:
        run = self._run
        named = _in_plain_containers(run, set(still))
        hidden = next(iter(named.values()), None)
        paths, first = run.names(), next(iter(still.values()))
        if hidden:
            hint = (
                f"`{hidden.partition('[')[0]}` is a plain list or dict, which `parameters()` "
                "does not look into: use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`"
            )
        elif holds_others:
            hint = (
                "make the optimizer from the model that is trained, after it is copied or replaced"
            )
        elif paths.keys().isdisjoint(still) and first.made_at and not _is_in_layer(first.made_at):
            hint = (
                "give it to the optimizer; in a module, keep the `nn.Parameter` itself as the "
                "attribute, and write `nn.Parameter(x.to(...))`, not `nn.Parameter(x).to(...)`"
            )
        else:
            hint = (
                "make the optimizer after the model's last change, from all weights that should learn, "
                "or call `add_param_group`; if they are meant to stay, call `requires_grad_(False)`"
            )
        for key in filter(still.__contains__, (*paths, *still)):
            named.setdefault(key, paths.get(key) or f"Parameter{list(still[key].shape)}")
        names, made_at = list(named.values()), still[next(iter(named))].made_at
        has, it = ("have", "them") if names[1:] else ("has", "it")
        instead = ", and none of its own parameters gets a gradient" * holds_others
        return run.draft(
            CODE,
            f"{listed(names)} {has} had a gradient for {PATIENCE} steps and {has} not moved: "
            f"{known.words} does not hold {it}{instead}",
            hint,
            known.made_at,
            (f"`{names[0]}` was made at", made_at if len(names) <= 2 or hidden else None),
            severity,
            steps=PATIENCE,
            parameters=names,
        )


def _is_uniform(parameter: Tensor) -> bool:
    values = dispatch.stored_values(parameter)
    first = [] if values is None else dispatch.tolist(values.detach().flatten()[:256])
    return len(set(first)) == 1


def _is_in_layer(site: Site) -> bool:
    return any(places.is_in("torch.nn.modules", each.file) for each in site.stack[-3:])


def _is_as_made(run: Run, outsider: _Outsider) -> bool:
    """False for a copy that an inner loop has loaded or adapted, as in meta-learning."""
    parameter = outsider.parameter()
    if parameter is None or outsider.is_copy:
        return not outsider.is_copy
    loaded = (p for module, _ in run.loaded.items() for p in parameters_of(module, recurse=False))
    is_changed = checksum(parameter) != outsider.checksum or run.trained.get(parameter)
    return not is_changed and not any(each is parameter for each in loaded)


def _of_fixed_models(run: Run, held: set[int]) -> set[int]:
    """The weights of models in `eval` mode that only pass gradients on, as in style transfer."""
    weights = (set(map(id, parameters_of(model))) for model in run.models() if not model.training)
    return {key for own in weights if held.isdisjoint(own) for key in own}


def _layout(model: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


def _in_plain_containers(run: Run, ids: set[int]) -> dict[int, str]:
    """The paths of those parameters that a module keeps in a list or dict of Python's."""
    found = {}
    for model in run.models():
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if name.startswith("_") or not isinstance(value, list | tuple | dict):
                    continue
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    own = item.named_parameters() if isinstance(item, nn.Module) else [("", item)]
                    for inner, parameter in own:
                        if id(parameter) in ids:
                            found[id(parameter)] = f"{path}.{name}[{key!r}].{inner}".strip(".")
    return found

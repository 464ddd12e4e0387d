"""A `load_state_dict(strict=False)` whose keys did not match."""

import weakref

from torch import Tensor, nn

from torchsan._compat.modules import modules_of, parameters_of
from torchsan.checks.training.calls import StateLoaded
from torchsan.checks.training.run import Run
from torchsan.findings.words import counted


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._unloaded: list[weakref.ref[nn.Module]] = []
        run.monitor.events.subscribe(StateLoaded, self._loaded)

    def _loaded(self, event: StateLoaded) -> None:
        run, module = self._run, event.module
        missing = set(getattr(event.result, "missing_keys", ()))
        unexpected = list(getattr(event.result, "unexpected_keys", ()))
        own = dict(module.named_parameters())
        matched = [name for name in own if name not in missing]
        paths = {name.rpartition(".")[0] for name in matched}
        for path, part in module.named_modules():  # A scripted module has no `get_submodule`.
            if path in paths:
                run.loaded.set(part, True)
        renamed = _renamed(event, {n: p for n, p in own.items() if n in missing}, unexpected)
        if matched and len(renamed) <= len(matched):
            self._dismiss(module)
            return
        site = run.monitor.sites.live()
        # A second state dict may add to a first, and a library may load a checkpoint part by part.
        is_addition = site.is_in_package or any(map(run.loaded.get, modules_of(module)))
        if not own or (not unexpected and (is_addition or event.state)):
            return
        message = (
            f"`load_state_dict` with `strict=False` loaded {len(matched) or 'none'} of the "
            f"model's {counted(len(own), 'parameter')}: "
        )
        if renamed:
            name, key = next(iter(renamed.items()))
            message += f"it has `{name}` where the checkpoint has `{key}`"
            hint = _renaming(name, key)
        elif unexpected:
            name = next(name for name in own if name in missing)
            message += f"it has keys such as `{name}`, and the checkpoint such as `{unexpected[0]}`"
            nested = [key for key in unexpected if isinstance(event.state.get(key), dict)]
            holders = [key for key in nested if not missing.isdisjoint(event.state[key])]
            hint = (
                f"pass `checkpoint[{holders[0]!r}]`, which holds the weights"
                if holders
                else "rename the keys to the model's, and check the `missing_keys` of the result"
            )
        else:
            message += "the state dict holds none"
            hint = "if the keys were filtered by name, compare them with the model's: none was left"
        draft = run.draft(
            "checkpoint-not-loaded", message, hint, site, count=len(own) - len(matched)
        )
        # The program may look at the result, and try again with other keys.
        self._unloaded = [ref for ref in self._unloaded if ref()] + [weakref.ref(module)]
        run.hold((self, id(module)), draft, "update")

    def _dismiss(self, loaded: nn.Module) -> None:
        for module in (ref() for ref in self._unloaded):
            if module is not None and _overlap(module, loaded):
                self._run.monitor.reporter.dismiss((self, id(module)))


def _overlap(one: nn.Module, other: nn.Module) -> bool:
    return not set(map(id, parameters_of(one))).isdisjoint(map(id, parameters_of(other)))


def _renamed(
    event: StateLoaded, missing: dict[str, nn.Parameter], keys: list[str]
) -> dict[str, str]:
    """The missing parameters that the checkpoint holds under a longer or a shorter name."""

    def endings(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[start:]) for start in range(1, len(parts))]

    tensors = {key: event.state[key] for key in keys if isinstance(event.state.get(key), Tensor)}
    longer = {ending: key for key in tensors for ending in endings(key)}
    found = {}
    for name, parameter in missing.items():
        key = longer.get(name) or next((each for each in endings(name) if each in tensors), None)
        if key and (nn.parameter.is_lazy(parameter) or tensors[key].shape == parameter.shape):
            found[name] = key
    return found


def _renaming(name: str, key: str) -> str:
    if key.endswith(name):
        new = f"key.removeprefix({key.removesuffix(name)!r})"
    else:
        new = f"{name.removesuffix(key)!r} + key"
    return f"rename the keys: `{{{new}: value for key, value in state.items()}}`"

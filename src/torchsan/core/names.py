"""The names under which a finding shows parameters."""

from collections.abc import Iterable

from torch.nn import Module

from torchsan._compat.modules import parameters_of, plain_path


def largest_first(models: Iterable[Module]) -> list[Module]:
    """Each once. A part that was also called by itself then comes after its model."""
    distinct = {id(model): model for model in models}.values()
    return sorted(distinct, key=lambda model: -sum(1 for _ in parameters_of(model)))


def parameter_names(models: Iterable[Module]) -> dict[int, str]:
    """By their ids. With several models, each is led by its class."""
    by_model: list[tuple[str, dict[int, str]]] = []
    seen: set[int] = set()
    for model in largest_first(models):
        own = {id(p): plain_path(n) for n, p in model.named_parameters() if id(p) not in seen}
        seen.update(own)
        if own:
            by_model.append((type(model).__name__, own))
    names, kinds = {}, [kind for kind, _ in by_model]
    for number, (kind, own) in enumerate(by_model):
        suffix = f"#{kinds[:number].count(kind) + 1}" if kinds.count(kind) > 1 else ""
        prefix = f"{kind}{suffix}." if len(kinds) > 1 else ""
        names.update({key: prefix + name for key, name in own.items()})
    return names

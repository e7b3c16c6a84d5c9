"""The names under which tensors are stored, which must outlast the libraries that name them in memory.

Any module may define `stored_name(name)`. It maps the name of a tensor below that module, as any version of a
library or of metaloom has spelt it, to the one that is stored. A stored name maps to itself.
"""

from collections.abc import Callable, Mapping

from torch import Tensor, nn


def stored_names(model: nn.Module) -> Callable[[str], str]:
    """The same mapping for the whole model, in which the outermost module that has one decides."""
    modules = model.named_modules(remove_duplicate=False)
    renamers: dict[str, Callable[[str], str]] = {
        f"{path}." if path else "": renamer
        for path, module in modules
        if callable(renamer := getattr(module, "stored_name", None))
    }

    def stored(name: str) -> str:
        prefix = next(filter(name.startswith, renamers), None)
        return name if prefix is None else prefix + renamers[prefix](name.removeprefix(prefix))

    return stored


def for_model(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors from a file, under the names that the model has for them. Others keep theirs."""
    stored = stored_names(model)
    own = {stored(name): name for name in model.state_dict()}
    return {own.get(stored(name), name): value for name, value in tensors.items()}


def checkpoint_keys(model: nn.Module) -> Callable[[str], str]:
    """`stored_names` for a checkpoint's keys, which are optimizer/NAME/KIND, SECTION/NAME or one word."""
    stored = stored_names(model)

    def key(given: str) -> str:
        section, _, rest = given.partition("/")
        if section == "optimizer":
            name, _, kind = rest.rpartition("/")
            return f"optimizer/{stored(name)}/{kind}"
        return f"{section}/{stored(rest)}" if rest else given

    return key

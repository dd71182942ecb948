"""The names that the published code bases give to the 1×1 convolutions of a layer or stage."""

from typing import Any, Literal

from torch import nn

from dass_kernels.torch_internals import CHILDREN

Names = Literal["asrf", "mstcn", "tecno"]
# The convolution that enters a stage or ends a layer, and a stage's classifier.
_NAMES = {
    "asrf": ("conv_in", "conv_out"),
    "mstcn": ("conv_1x1", "conv_out"),
    "tecno": ("conv_1x1", "conv_out_classes"),
}
_SYNONYMS = {name: role for role in zip(*_NAMES.values(), strict=True) for name in role}


def child_names(names: Names) -> tuple[str, str]:
    if names not in _NAMES:
        raise ValueError(f"names must be one of {', '.join(_NAMES)}, not {names!r}")
    return _NAMES[names]


class AnyNames(nn.Module):
    """Registers a child under one name, and takes its synonyms as attributes and when loading."""

    def _own_name(self, name: str) -> str:
        if name in _SYNONYMS and name not in (children := self.__dict__.get(CHILDREN, ())):
            return next((own for own in children if own in _SYNONYMS[name]), name)
        return name

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(self._own_name(name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(self._own_name(name), value)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name, dot, rest = key.removeprefix(prefix).partition(".")
            if (ours := prefix + self._own_name(name) + dot + rest) not in state_dict:
                state_dict[ours] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

"""Reads a module of a decoder layer strictly: what is missing or unknown raises `Unsupported`."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from unweight.torch.engine.spec import Unsupported
from unweight.torch.engine.tensors import check_shareable
from unweight.torch.guard.plain import plain_class


@dataclass(frozen=True)
class Part:
    """A module, with its path for messages."""

    module: Any
    path: str
    home: str  # The Python module that defines the family's classes.
    prefix: str  # Of those classes' names.
    layer_index: int
    # The names that have been read, by the path and the module. A layer's parts share it.
    read: dict[tuple[str, Any], set[str]] = field(default_factory=dict)

    def note_read(self, *names: str) -> None:
        self.read.setdefault((self.path, self.module), set()).update(names)

    def __getitem__(self, name: str) -> "Part":
        child = self.module._modules.get(name)
        if child is None or name in vars(self.module):
            raise self.unsupported(f"has no module {name}")
        self.note_read(name)
        return replace(self, module=child, path=f"{self.path}.{name}")

    @property
    def class_name(self) -> str:
        kind = plain_class(self.module)
        return f"{kind.__module__}.{kind.__qualname__}"

    def unsupported(self, why: str) -> Unsupported:
        return Unsupported(f"{self.path} {why}")

    def unknown_class(self) -> Unsupported:
        return self.unsupported(f"is a {self.class_name}")

    def is_a(self, kind: str) -> bool:
        """Whether its class is the family's own `kind`, such as "MLP" for LlamaMLP."""
        return self.class_name == f"{self.home}.{self.prefix}{kind}"

    def expect(self, kind: str) -> None:
        if not self.is_a(kind):
            raise self.unknown_class()
        self.expect_eval_mode()

    def expect_all_read(self) -> None:
        """Refuse a child or a tensor, in any of the family's own modules, that nothing has read."""
        for (path, module), names in self.read.items():
            if plain_class(module).__module__ == self.home:
                for name, held in (module._modules | module._parameters | module._buffers).items():
                    if held is not None and name not in names:
                        raise Unsupported(f"{path} has {name}, which the engine does not know")

    def expect_eval_mode(self) -> None:
        if self.module.training:
            raise self.unsupported("is in training mode")

    def expect_class(self, *classes: type) -> None:
        if plain_class(self.module) not in classes:
            raise self.unknown_class()

    def setting(self, name: str) -> Any:
        if not hasattr(self.module, name):
            raise self.unsupported(f"has no {name}")
        self.note_read(name)
        return getattr(self.module, name)

    def expect_setting(self, name: str, *known: Any) -> None:
        value = self.setting(name)
        if isinstance(value, Tensor) or value not in known:
            raise self.unsupported(f"has {name} = {value!r}")

    def _typed(self, name: str, *types: type) -> Any:
        # A tensor or a subclass could change with no sign of it.
        if type(value := self.setting(name)) not in types:
            raise self.unsupported(f"has {name} = {value!r}")
        return value

    def number(self, name: str) -> float:
        return float(self._typed(name, float, int))

    def flag(self, name: str) -> bool:
        return bool(self._typed(name, bool, int))

    def count(self, name: str) -> int:
        if not 0 < (value := int(self._typed(name, int))) < 1 << 31:
            raise self.unsupported(f"has {name} = {value}")
        return value

    def tensor(self, name: str, ndim: int) -> Tensor:
        tensor = check_shareable(self.setting(name), f"{self.path}.{name}")
        if tensor.ndim != ndim:
            raise self.unsupported(f"has a {name} of {tensor.ndim} dimensions")
        return tensor

"""The inert stand-in for a pickled object, whose real class is never imported."""

from typing import Any


class Record:
    """What a pickle says about an instance of any class, or about the result of any call.

    A pickle makes an object by calling a class or function with some `arguments`, and then hands it its `state`. A
    record only keeps the two. For a torch module, the state is the dict of its attributes.
    """

    origin = ""  # the class or function that the pickle names, with its module; see `record_class`
    arguments: tuple
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        # A pickle may call `__new__` alone, so there is no `__init__`.
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drop an item that a pickle puts into a subclass of dict. No reader needs those."""

    def extend(self, items: Any) -> None:
        """Drop the items that a pickle puts into a subclass of list."""

    @property
    def kind(self) -> str:
        """The name of the class, without its module."""
        _, _, name = self.origin.rpartition(".")
        return name

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute, submodule, parameter or buffer of the torch module that this stands for."""
        everything = {}
        for table in ("_buffers", "_parameters", "_modules"):
            everything.update(self.state.get(table, {}))
        everything.update(self.state)
        return everything.get(name, default)

    def __getitem__(self, name: str) -> Any:
        """Like `get`, but a part that is missing or None is a `KeyError`."""
        value = self.get(name)
        if value is None:
            raise KeyError(f"{self.kind}.{name}")
        return value

    def children(self) -> dict[str, "Record"]:
        """Return the submodules by name, in their order."""
        return dict(self.state["_modules"])


def record_class(origin: str) -> type[Record]:
    """Return a subclass of `Record` that stands for the class or function `origin`."""
    return type("Record", (Record,), {"origin": origin})

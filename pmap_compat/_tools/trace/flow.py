"""Where the arrays of a run were made, and at which expressions they were seen.

An array is known by its identity. It gets a *token* at the first expression that shows it: that
expression's number, and the array's path within its value. Project functions and maps are values
with tokens too. This is the listener of `probes`, and it imports neither NumPy nor JAX.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pmap_compat._observers import Map
from pmap_compat._tools.trace import probes
from pmap_compat._tools.trace.identity import map_of

Path = tuple[Hashable, ...]
# ("at", node, path), ("result", map's site, path), ("map", site), ("code", node), or one of these:
Token = tuple[Any, ...]
OTHER: Token = ("other",)  # anything that is not followed, such as a number or a tracer
RECORD_CLASS: Token = ("record class",)  # a class whose constructor only stores what it is given
PMAP: Token = ("pmap",)  # the function that makes maps
PADDING_WRAPPER: Token = ("pad_shard_unpad",)
_MUTABLE: Token = ("mutable",)  # never recorded
ANY_PART = "*"  # in a path: an item of a long collection, or a key that source cannot spell

_PLAIN = frozenset({int, float, bool, str, bytes, complex, range, slice, type(None)})
_PLAIN |= {types.ModuleType, types.BuiltinFunctionType}
# Of a longer collection only both ends are looked at, or a growing history would cost ever more.
_LONGEST_LIST, _LONGEST_DICT, _END = 64, 4096, 4
_DEEPEST = 24
# An expression with a large value that has long shown nothing new is looked at ever less often.
_MANY_LEAVES, _PATIENCE = 64, 64


@dataclasses.dataclass(slots=True)
class _Tag:
    reference: weakref.ref[Any]
    token: Token
    birth: int


class FlowListener:
    def __init__(self) -> None:
        self._tags: dict[int, _Tag] = {}
        self._births = 0
        self._sites: weakref.WeakKeyDictionary[Map, int] = weakref.WeakKeyDictionary()
        self._kinds: dict[type, str] = {}
        self._repeats: dict[int, int] = {}
        self._empty: dict[tuple[int, Path], Any] = {}  # the last such container at each place
        self._holders: dict[int, set[tuple[int, Path]]] = {}  # those places, by its id
        self._local = threading.local()
        self.failure: str | None = None  # why what follows is incomplete
        self.modules: set[str] = set()  # the names of those that have probes
        self.ran: set[int] = set()
        self.plain: set[int] = set()  # the expressions that had a number, a string or the like
        self.seen: set[tuple[int, Path, Token, tuple[int, ...]]] = set()  # the last is a shape
        self.links: set[tuple[Token | None, Token]] = set()  # an array's old token and its new one
        self.traced: set[tuple[int | None, int, bool | None]] = set()  # map, branch, its outcome
        # What was later put into a container that an expression had shown while it was empty.
        self.filled: set[tuple[int, Path, Token, tuple[int, ...]]] = set()
        self.on_host: set[int] = set()  # the expressions that had a NumPy array

    # What the probes call.

    def see(self, node: int, value: Any) -> Any:
        if type(value) in _PLAIN:
            self.plain.add(node)
        elif (repeats := self._repeats.get(node, 0)) > _PATIENCE and repeats & (repeats - 1):
            self._repeats[node] += 1
        else:
            known = len(self.seen)
            if self._note(node, value, self._births) > _MANY_LEAVES:
                self._repeats[node] = repeats + 1 if len(self.seen) == known else 0
        return value

    def clock(self) -> int:
        return self._births

    def returned(self, node: int, since: int, value: Any) -> Any:
        if type(value) in _PLAIN:
            self.plain.add(node)
        else:
            self._note(node, value, since)
        return value

    def decorator(self, node: int, decorate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda function: self._claim(node, decorate(function))

    def enter(self, node: int, mark: str) -> None:
        self.ran.add(node)
        if hasattr(self._local, "site"):
            self.traced.add((self._local.site, node, None))

    def branch(self, node: int, test: Any) -> bool:
        outcome = bool(test)
        if hasattr(self._local, "site"):
            self.traced.add((self._local.site, node, outcome))
        return outcome

    # What the observer of map calls uses.

    def site_of(self, map: Map) -> int | None:
        """The first expression or decorator that showed the map."""
        return self._sites.get(map)

    def token_of(self, leaf: Any) -> Token:
        tag = self._tags.get(id(leaf))
        return tag.token if tag and tag.reference() is leaf else OTHER

    def give(self, leaf: Any, token: Token) -> None:
        if self._kind(type(leaf)) in ("array", "numpy"):
            key, self._births = id(leaf), self._births + 1
            reference = weakref.ref(leaf, lambda _: self._tags.pop(key, None))
            self._tags[key] = _Tag(reference, token, self._births)

    def tracing(self, site: int | None, trace: Callable[[], Any]) -> Any:
        """Call `trace`, and note the functions and branches that it runs as those of one map."""
        self._local.site = site
        try:
            return trace()
        finally:
            del self._local.site

    def _claim(self, node: int, value: Any) -> Any:
        if self._kind(type(value)) == "wrapper" and (map := map_of(value)):
            self._sites.setdefault(map, node)
        return value

    def _note(self, node: int, value: Any, since: int) -> int:
        """Returns the number of leaves."""
        self.ran.add(node)
        try:
            leaves = list(self._leaves(self._claim(node, value), (), set()))
        except Exception as error:  # The program's own classes may raise anything.
            self.failure = f"a value could not be looked into ({type(error).__name__})"
            return 0
        found: list[Any] = [
            (path, token, ()) if token else (path, self._array(node, path, leaf, since), leaf.shape)
            for path, leaf, token in leaves
            if token is not _MUTABLE
        ]
        self.seen.update((node, path, token, shape) for path, token, shape in found)
        for path, container, _ in (leaf for leaf in leaves if leaf[2] is _MUTABLE):
            self._note_container(node, path, container, found)
        return len(leaves)

    def _array(self, node: int, path: Path, array: Any, since: int) -> Token:
        if self._kinds[type(array)] == "numpy":
            self.on_host.add(node)
        old, new = self.token_of(array), ("at", node, path)
        if old is OTHER:
            self.links.add((None, new))
            self.give(array, new)
        elif (tag := self._tags[id(array)]).birth > since:
            # This call made it. So each caller of a helper gets tokens of its own.
            self.links.add((old, new))
            tag.token = new
        else:
            return old
        return new

    def _note_container(self, node: int, path: Path, container: Any, found: list[Any]) -> None:
        """A list that is filled under one name is filled under its other names too."""
        parts = container.values() if isinstance(container, dict) else container
        if len(container) <= _END and all(type(part) in _PLAIN for part in parts):
            place = node, path
            if holders := self._holders.get(old := id(self._empty.get(place))):
                holders.discard(place)
                if not holders:
                    self._holders.pop(old, None)
            self._empty[place] = container  # which keeps its id from being used again
            self._holders.setdefault(id(container), set()).add(place)
        elif holders := self._holders.get(id(container)):
            inside = [(at[len(path) :], *rest) for at, *rest in found if at[: len(path)] == path]
            for holder, start in list(holders):
                self.filled.update((holder, start + at, *rest) for at, *rest in inside)  # type: ignore[misc]

    def _leaves(
        self, value: Any, path: Path, within: set[int]
    ) -> Iterator[tuple[Path, Any, Token | None]]:
        """Each array, with no token; and what else is in `value`, with one."""
        kind = self._kind(type(value))
        if kind in ("array", "numpy"):
            yield path, value, None
        elif kind == "other" or len(path) > _DEEPEST or id(value) in within:
            yield path, value, OTHER
        elif kind in ("callable", "wrapper"):
            yield from ((path, value, token) for token in [*self._callable(value)] or [OTHER])
            if isinstance(value, functools.partial):
                yield from self._leaves([value.args, value.keywords], (*path, ANY_PART), within)
        else:
            if kind == "object":  # To `jax.tree.map` it is one leaf.
                tokens = OTHER, *self._callable(type(value).__call__)
                yield from ((path, value, token) for token in tokens)
            elif type(value) in (list, dict, collections.deque, collections.defaultdict):
                yield path, value, _MUTABLE
            within.add(id(value))
            for key, part in _parts(value, kind):
                if part is not None or kind == "object":
                    yield from self._leaves(part, (*path, path_key(key)), within)
            if kind != "object":  # Objects may form a web, so each is entered once.
                within.discard(id(value))

    def _callable(self, value: Any) -> Iterator[Token]:
        while isinstance(value, (functools.partial, types.MethodType)):
            value = value.func if isinstance(value, functools.partial) else value.__func__
        if isinstance(value, type):
            if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
                yield RECORD_CLASS
            value = value.__init__  # type: ignore[misc]
        if isinstance(value, types.FunctionType):
            if (node := _node_of(value.__code__)) is not None:
                yield "code", node
            elif value is getattr(sys.modules.get("jax"), "pmap", None) or _is_our_pmap(value):
                yield PMAP
            elif value.__name__ == "pad_shard_unpad_wrapper":
                yield PADDING_WRAPPER
                for cell in value.__closure__ or ():
                    yield from self._callable(cell.cell_contents)
        elif self._kind(type(value)) == "wrapper" and (map := map_of(value)):
            yield "map", self._sites.get(map)

    def _kind(self, cls: type) -> str:
        if cls not in self._kinds:
            self._kinds[cls] = _kind(cls, self.modules)
        return self._kinds[cls]

    def facts(self) -> dict[str, Any]:
        """All that was noted, as JSON."""
        names = "ran", "plain", "seen", "filled", "links", "traced", "on_host"
        return {name: list(getattr(self, name)) for name in names} | {"failure": self.failure}


_node_of = functools.lru_cache(maxsize=None)(probes.node_of)


def _is_our_pmap(function: types.FunctionType) -> bool:
    return function.__name__ == "pmap" and str(function.__module__).startswith("pmap_compat")


def path_key(key: Hashable) -> Hashable:
    return key if type(key) in (str, int) else ANY_PART


def _kind(cls: type, project: set[str]) -> str:
    jax, numpy = sys.modules.get("jax"), sys.modules.get("numpy")
    callables = types.FunctionType, types.MethodType, functools.partial, type
    if issubclass(cls, getattr(numpy, "ndarray", ())):
        return "numpy"
    if cls.__name__ in ("ArrayImpl", "PRNGKeyArray"):
        return "array"
    if str(cls.__module__).startswith("pmap_compat.") and hasattr(cls, "__get__"):
        return "wrapper"  # a map, or `jit` of one
    if issubclass(cls, callables):
        return "callable"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if issubclass(cls, (list, tuple, collections.deque)):
        return "list"
    if issubclass(cls, dict):
        return "dict"
    trees = getattr(jax, "tree_util", None)
    if trees and cls is not type(None) and trees.default_registry.is_node(cls):
        return "node"
    has_fields = cls.__module__ in project or cls is types.SimpleNamespace
    return "object" if has_fields or dataclasses.is_dataclass(cls) else "other"


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Past any `__getattr__`, which would run the program's code."""
    for name in ("__dict__", *getattr(type(value), "__slots__", ())):
        with contextlib.suppress(AttributeError):
            field = object.__getattribute__(value, name)
            yield from list(field.items()) if name == "__dict__" else [(name, field)]


def _parts(value: Any, kind: str) -> Iterable[tuple[Hashable, Any]]:
    if kind == "namedtuple":
        return zip(value._fields, value)
    if kind == "list":
        if len(value) <= _LONGEST_LIST:
            return enumerate(list(value))
        return [(ANY_PART, value[i]) for i in range(-_END, _END)]
    if kind == "dict":
        items = dict.items(value)
        if len(items) <= _LONGEST_DICT:
            return list(items)
        return [(ANY_PART, part) for _, part in (next(iter(items)), next(reversed(items)))]
    if kind == "object":
        return _fields(value)
    from pmap_compat._roles.trees import children, name_of  # The program has imported jax.

    try:
        return [(name_of(key), part) for key, part in children(value) or ()]
    except Exception:  # It is still being built, as `self` in a constructor is.
        return []

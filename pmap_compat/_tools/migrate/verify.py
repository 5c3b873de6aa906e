"""Run a plan's source on the inputs of real calls, and hold its results against the pmap's."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmap_compat._roles.trees import BATCH, REPLICATED
from pmap_compat._tools.migrate.explain.survey import Leaf, Survey
from pmap_compat._tools.migrate.roles import Form, Roles
from pmap_compat._tools.migrate.samples import Sample, expanded, gather
from pmap_compat._tools.migrate.source import Source
from pmap_compat._tools.migrate.values import Signature
from pmap_compat._tools.trace.reading import is_key, read_pieces, shape_of

_TOLERANCE = 1e-5  # of an array's largest value, as in `compare`
_UPDATE_TOLERANCE = 1e-2  # of the largest change in state, which a small learning rate keeps small


class Failure(NamedTuple):
    text: str
    ran: bool = True  # whether it got as far as results
    error: float = math.inf

    @property
    def cause(self) -> str:
        """Why `jit` will not do, if this is how its source failed."""
        if not self.ran:
            return f"the body cannot take the whole batch (under jit, {self.text})"
        if self.error <= _TOLERANCE:
            return (
                f"jit changes the answers slightly ({self.text}). That may be only rounding, as in "
                "a gradient that is zero in theory, or a small effect of the local batch"
            )
        return (
            "the body depends on the local batch, as statistics or random draws do (under jit, "
            f"{self.text})"
        )


class Verifier:
    """For one source, which it compiles once."""

    def __init__(
        self, survey: Survey, callee: str, signature: Signature, roles: Roles, source: Source
    ) -> None:
        self._survey, self._signature, self._roles, self._source = survey, signature, roles, source
        self._namespace: dict[str, Any] = {callee: survey.body.fun}
        if source.is_rewrite:
            fun: Any = survey.body.fun
            self._namespace = dict(fun.__globals__)
            with contextlib.suppress(ValueError):  # a cell that is still empty
                self._namespace |= inspect.getclosurevars(fun).nonlocals
        self._checked = 0
        self._failure: Failure | None = None

    def failure(self, samples: list[Sample]) -> Failure | None:
        """Try the calls that are new since the last time. Every process gets the same verdict."""
        while self._failure is None and self._checked < len(samples):
            own = self._try(samples[self._checked])
            self._checked += 1
            every = gather(np.array([own is not None, own is None or own.ran]), self._survey)
            if every[:, 0].any():
                text, _, error = own or Failure("its results differ in another process")
                ran = bool(every[:, 1].all())
                self._failure = Failure(f"on call {self._checked}, {text}", ran, error)
        return self._failure

    def _try(self, sample: Sample) -> Failure | None:
        try:
            if not self._checked:
                exec(compile(self._source.text, "<migration plan>", "exec"), self._namespace)
            parts = zip(sample.inputs, self._survey.inputs, self._roles.forms)
            args, kwargs = self._survey.body.arguments([self._placed(*part) for part in parts])
            result = jax.block_until_ready(self._namespace[self._source.defines](*args, **kwargs))
        except Exception as error:
            message = str(error).strip().partition("\n")[0][:300]
            return Failure(f"it raised {type(error).__name__}: {message}", ran=False)
        return max(self._failures(sample, result), key=lambda x: x.error, default=None)

    def _placed(self, rows: np.ndarray, leaf: Leaf, form: Form) -> Any:
        values, dtype = self._moved(rows, form), leaf.row.dtype
        if leaf.row.weak_type and not values.ndim:
            return values.item()
        mesh: Mesh = self._namespace["mesh"]
        axes = dict(zip(form.axes, mesh.axis_names))
        spec = (
            [mesh.axis_names] if form.role == BATCH else [axes.get(i) for i in range(values.ndim)]
        )
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        has_keys = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
        values = values if has_keys else values.astype(dtype)
        # Copies: on CPUs, a donated array may otherwise take the sample's own memory.
        array = jax.make_array_from_callback(values.shape, sharding, lambda i: np.array(values[i]))
        return jax.random.wrap_key_data(array, dtype=dtype) if has_keys else array

    def _moved(self, rows: np.ndarray, form: Form) -> np.ndarray:
        """The rows of a sample as the array that the moved function has for them."""
        sizes = self._survey.sizes
        if form.role == REPLICATED:
            return rows.reshape(rows.shape[len(sizes) :])
        if form.role == BATCH:
            shape = rows.shape[len(sizes) :]
            return expanded(rows, sizes).reshape(np.prod(sizes) * shape[0], *shape[1:])
        kept = expanded(rows, sizes)[
            tuple(0 if axis is None else slice(None) for axis in form.axes)
        ]
        axes = [axis for axis in form.axes if axis is not None]
        return np.moveaxis(kept, range(len(axes)), axes)

    def _failures(self, sample: Sample, result: Any) -> Iterator[Failure]:
        leaves, structure = jax.tree.flatten(result)
        if structure != self._survey.out_structure:
            yield Failure("the result has another structure")
            return
        forms, links = self._roles.forms, self._roles.links
        state = {j: i for link in links for i, j in zip(link.argument.leaves, link.result.leaves)}
        parts = zip(leaves, sample.outputs, self._survey.outputs)
        for j, (got, rows, leaf) in enumerate(parts, len(sample.inputs)):
            wanted = self._moved(rows, forms[j])
            if (shape_of(got), got.dtype) != (wanted.shape, leaf.row.dtype):
                found = f"{got.dtype}{list(got.shape)}, not {leaf.row.dtype}{list(wanted.shape)}"
                yield Failure(f"{self._path(j)} is {found}")
                continue
            is_state = j in state and forms[state[j]] == forms[j]
            before = self._moved(sample.inputs[state[j]], forms[j]) if is_state else None
            # Where out_axes was None, the pmap showed only the first row.
            axes = zip(forms[j].axes, leaf.placement)
            hidden = [axis for axis, old in axes if old is None and axis is not None]
            if error := _largest_error(got, wanted, before, hidden):
                size = f" by {error:.3g}" if math.isfinite(error) else ""
                yield Failure(f"{self._path(j)} differs{size}", error=error)

    def _path(self, leaf: int) -> str:
        return self._signature.paths(lambda i: i == leaf)[0]


def _largest_error(
    got: Any, wanted: np.ndarray, before: np.ndarray | None, hidden: list[int]
) -> float:
    """Among the elements that are out of tolerance; infinite for integers, keys and NaN."""
    allowed, largest = np.zeros(wanted.shape), 0.0
    is_exact = is_key(got) or not jnp.issubdtype(got.dtype, jnp.inexact)
    with np.errstate(all="ignore"):
        if not is_exact:
            epsilon = float(jnp.finfo(got.dtype).eps)
            allowed += max(_TOLERANCE, 2 * epsilon) * (_peak(wanted) + np.abs(wanted))
            if before is not None:
                change = _UPDATE_TOLERANCE * _peak(wanted - before) + 4 * epsilon * _peak(wanted)
                allowed = np.minimum(allowed, change)
        for index, data in read_pieces(got):  # every device's copy, whatever the sharding claims
            if any(index[axis].start for axis in hidden):
                continue
            old, new = wanted[index], data.astype(wanted.dtype)
            wrong = (old != new) & ((old == old) | (new == new))
            if wrong.any() and (is_exact or not np.isfinite(np.abs(new - old)[wrong]).all()):
                return math.inf
            if not is_exact:
                errors = np.abs(new - old)
                beyond = wrong & (errors > allowed[index])
                largest = max(largest, float(np.max(errors, where=beyond, initial=0)))
    return largest


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))

"""Teaching `checkify` a primitive, for which JAX has no public interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Primitive

from pmap_compat._jax.private_names import CHECKIFY

MODULE = checkify.checkify.__module__
# From the enabled errors, the operands and the parameters, to an error and the results.
Rule = Callable[..., tuple[checkify.Error, Any]]


def register(primitive: Primitive, run: Rule) -> None:
    def rule(*arguments: Any, **params: Any) -> Any:
        # Releases differ in what they pass before the enabled errors.
        start = next(i for i, a in enumerate(arguments) if isinstance(a, (set, frozenset)))
        *context, earlier = arguments[:start]
        enabled, *operands = arguments[start:]
        error, results = run(frozenset(enabled), operands, **params)
        check = jax.make_jaxpr(lambda error: checkify.check_error(error))(error)
        parts = jax.tree_util.tree_leaves(error)
        return CHECKIFY.private.evaluate(*context, check, enabled, earlier, *parts)[0], results

    CHECKIFY.private.rules[primitive] = rule


@CHECKIFY.self_test
def _finds_an_error_inside_a_primitive() -> bool:
    hidden_log = Primitive("hidden_log")
    hidden_log.def_abstract_eval(lambda aval: aval)
    register(hidden_log, lambda errors, operands: checkify.checkify(jax.lax.log, errors)(*operands))
    checked = checkify.checkify(hidden_log.bind, checkify.nan_checks)
    return [checked(np.float32(x))[0].get() is None for x in (1, -1)] == [True, False]

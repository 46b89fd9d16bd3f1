"""Finds from an optimiser's traced program whether stacking the layers would change its updates.

Nothing is run, so a threshold that is seldom reached, or a rate that starts at 0, hides nothing.
Where in doubt, each function gives the answer that is slower and always right.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxrl4llm.base.protocols import Params

# The parameters by which an operation names axes.
_AXES = {"axes", "axis", "dimension", "dimensions", "dimension_numbers", "permutation"}
# A total over all the weights, such as their norm, is the same however they are stacked. These
# operations make one array's total, and these join several.
_TOTALS = {"dot_general", "reduce_and", "reduce_sum"}
_JOINS = {"add", "and", "broadcast_in_dim", "concatenate", "convert_element_type", "stack"}


def trace(optimizer: optax.GradientTransformation, params: Params) -> ClosedJaxpr:
    """Returns the program of a first update, whose inputs are the gradients and the weights."""

    def first_update(grads: Params, params: Params) -> Any:
        return optimizer.update(grads, optimizer.init(params), params)

    return jax.make_jaxpr(first_update)(params, params)


def ignores_shapes(stacked: ClosedJaxpr, single: ClosedJaxpr) -> bool:
    """Returns whether an optimiser works weight by weight, alike for stacked layers and for one."""
    return (
        _is_elementwise(stacked.jaxpr, arrays=len(stacked.in_avals) // 2)
        and _fingerprint(stacked.jaxpr) == _fingerprint(single.jaxpr)
        and all(map(np.array_equal, stacked.consts, single.consts))
    )


def keeps_arrays_apart(program: ClosedJaxpr) -> bool:
    """Returns whether each array's update depends on no other array, and on no random number."""
    arrays = len(program.in_avals) // 2
    if any(len({index % arrays for index in read}) > 1 for read in inputs_read(program)):
        return False
    return not any(eqn.primitive.name == "random_bits" for eqn in _equations(program.jaxpr))


def inputs_read(program: ClosedJaxpr) -> list[set[int]]:
    """Returns, for each of a program's results, the indices of the inputs that it may depend on."""
    return _sources(program.jaxpr, [{index} for index in range(len(program.in_avals))])


def _sources(jaxpr: Jaxpr, inputs: list[set[int]]) -> list[set[int]]:
    """Carries a set for each input through to the results."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(atoms: Any) -> list[set[int]]:
        return [set() if isinstance(atom, Literal) else known.get(atom, set()) for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":  # Optax jits functions of whole trees.
            (inner,) = jaxprs_in_params(eqn.params)
            known |= zip(eqn.outvars, _sources(inner, of(eqn.invars)), strict=True)
        else:
            known |= dict.fromkeys(eqn.outvars, set().union(*of(eqn.invars)))
    return of(jaxpr.outvars)


def _is_elementwise(jaxpr: Jaxpr, arrays: int) -> bool:
    """Returns whether a program is elementwise, apart from totals over all of the `arrays`."""
    partial: dict[Any, int] = {}  # For each unfinished total, how many arrays are in it.
    for eqn in jaxpr.eqns:
        name, result = eqn.primitive.name, eqn.outvars[0] if eqn.outvars else None
        count = sum(partial.get(var, 0) for var in _variables(eqn.invars))
        if name in _TOTALS and not _shape(result):
            count = count or 1
        elif count and name not in _JOINS:
            return False
        elif inner := list(jaxprs_in_params(eqn.params)):
            if not all(_is_elementwise(body, arrays) for body in inner):
                return False
        elif not count and _mixes_elements(eqn):
            return False
        if count and (count != arrays or _shape(result)):
            partial[result] = count
    return not any(var in partial for var in _variables(jaxpr.outvars))


def _mixes_elements(eqn: JaxprEqn) -> bool:
    if eqn.invars and all(map(_is_random, eqn.invars)):  # Noise has no order to keep.
        return False
    if eqn.primitive.name == "reshape":
        return len(_shape(eqn.outvars[0])) != 1
    shapes = {_shape(var) for var in (*eqn.invars, *eqn.outvars) if math.prod(_shape(var)) > 1}
    return len(shapes) > 1 or any(eqn.params.get(name) is not None for name in _AXES)


def _fingerprint(jaxpr: Jaxpr) -> int:
    """Returns a hash that is equal for programs that differ only in their arrays' shapes."""
    known: dict[Any, Any] = {var: n for n, var in enumerate((*jaxpr.invars, *jaxpr.constvars))}

    def of(var: Any) -> Any:
        return repr(var.val) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        inputs = tuple(map(of, eqn.invars))
        if eqn.primitive.name == "reshape":  # It is left out for an array that is flat already.
            known[eqn.outvars[0]] = inputs[0]
            continue
        inner = tuple(map(_fingerprint, jaxprs_in_params(eqn.params)))
        for index, var in enumerate(eqn.outvars):
            known[var] = hash((eqn.primitive.name, inputs, inner, index))
    return hash(tuple(map(of, jaxpr.outvars)))


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _shape(var: Any) -> tuple[int, ...]:
    return tuple(var.aval.shape)


def _is_random(var: Any) -> bool:
    dtype = var.aval.dtype
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or jnp.issubdtype(dtype, jnp.unsignedinteger)

"""Read MACE's product basis as a polynomial of each channel's components, followed by a linear map.

For each output irrep and each order of product, the file has a tensor of couplings U and weights w. At order two:

    output[c] = Σ_k w[element, k, channel] · Σ_ab U[c, a, b, k] · input[a] · input[b]

U is mostly zero, and input[a] · input[b] is the same as input[b] · input[a]. So the reader sums U over the orderings of
its input indices, and keeps only the distinct products that are left. These are the polynomial's *terms*. A term's
coefficient is its row of the *basis*, which holds those sums, times w.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalc.catalogue.record import Record
from gpcalc.kernels.irreps import Irreps, width
from gpcalc.kernels.ops.contraction import ContractionSpec, Monomial
from gpcalc.models.mace import e3nn_records as e3nn
from gpcalc.models.mace.e3nn_records import expect
from gpcalc.models.reading import finite, not_implemented
from gpcalc.nn.equivariant.contraction import Contraction
from gpcalc.nn.equivariant.linear import Linear

_CANCELLED = 1e-6  # a sum of couplings this much smaller than the largest is zero, but for the file's rounding


class _Part(NamedTuple):
    """The terms of one order for one output irrep."""

    terms: list[Monomial]
    basis: Tensor  # [terms, couplings]
    weights: Tensor  # [elements, couplings, channels]


def read_product(product: Record, inputs: Irreps, slots: Tensor) -> tuple[Contraction, Linear]:
    """Return the polynomial, and the linear map that mixes its channels afterwards."""
    expect(product, "mace", "EquivariantProductBasisBlock")
    mixing = e3nn.linear(product["linear"])
    outputs = mixing.spec.inputs
    contractions = expect(product["symmetric_contractions"], "mace", "SymmetricContraction")["contractions"]
    components = width(inputs) // inputs[0].channels

    parts = []
    first_output = 0
    for contraction, block in zip(contractions.children().values(), outputs, strict=True):
        for order in range(1, contraction["correlation"] + 1):
            own_outputs = range(first_output, first_output + block.irrep.size)
            parts.append(_read_part(contraction, order, components, own_outputs))
        first_output += block.irrep.size

    terms = [term for part in parts for term in part.terms]
    basis = torch.block_diag(*[part.basis for part in parts])
    weights = torch.cat([part.weights for part in parts], dim=1)
    # The kernels want terms that differ only in their last factor side by side, so as to multiply the others once.
    ranking = sorted(range(len(terms)), key=lambda index: (terms[index].factors[:-1], terms[index]))
    spec = ContractionSpec(inputs, outputs, tuple(terms[index] for index in ranking))
    if product.get("use_agnostic_product"):  # all elements share one set of weights
        slots = torch.zeros_like(slots)
    return Contraction(spec, basis[ranking], weights, slots), mixing


def _read_part(contraction: Record, order: int, components: int, outputs: range) -> _Part:
    """Read the products of `order` of a channel's `components` that add to these components of the output."""
    if not contraction.get("element_dependent", True):
        raise not_implemented("element_dependent=False")
    weights = _weights(contraction, order)
    count = weights.shape[1]
    couplings = _couplings(contraction, order)
    if not couplings.any():  # no product of this order gives this irrep, and the file holds a placeholder
        return _Part(terms=[], basis=torch.zeros(0, count, dtype=torch.float64), weights=weights)

    input_axes = [components] * order
    products, basis = _distinct_products(couplings.reshape(len(outputs), *input_axes, count))
    terms = [Monomial(factors=tuple(factors), output=outputs[output]) for output, *factors in products.tolist()]
    return _Part(terms, basis, weights)


def _weights(contraction: Record, order: int) -> Tensor:
    """Return w for one order."""
    highest = contraction["correlation"]
    container = contraction["weights"]
    if container.kind == "ParameterDict":  # until the end of 2022, they were stored by order
        return e3nn.weights(container, str(order))
    if order == highest:
        return e3nn.weights(contraction, "weights_max")
    return e3nn.weights(container, str(highest - 1 - order))  # a list of the other orders, from the highest down


def _couplings(contraction: Record, order: int) -> Tensor:
    """Return U for one order."""
    by_order = contraction.get("U_tensors")
    if by_order:  # old files have this dict, where later ones have buffers
        return finite("Contraction.U_tensors", by_order[order])
    return e3nn.weights(contraction, f"U_matrix_{order}")


def _distinct_products(couplings: Tensor) -> tuple[Tensor, Tensor]:
    """Sum U, [output, input, ..., input, coupling], over the orderings of its input indices.

    Returns:
        The products that do not cancel, as rows of the output and then the inputs in ascending order; and their sums,
        [products, couplings].
    """
    indices = couplings.any(dim=-1).nonzero()  # [entries, 1 + order]
    values = couplings[tuple(indices.T)]  # [entries, couplings]
    ordered = torch.cat([indices[:, :1], indices[:, 1:].sort().values], dim=1)
    products, product_of_entry = ordered.unique(dim=0, return_inverse=True)
    sums = couplings.new_zeros(len(products), couplings.shape[-1]).index_add(0, product_of_entry, values)
    kept = sums.abs().amax(dim=1) > _CANCELLED * sums.abs().max()
    return products[kept], sums[kept]

"""Build the network from a .model file that `mace-torch` saved. The chosen head is folded into the readouts."""

import re

import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.kernels.irreps import SCALAR, Irreps, width
from gpcalc.kernels.ops.contraction import ContractionSpec, Term
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.ops.gate import Activation
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.models import conventions
from gpcalc.models.io.inert import Record, read_records
from gpcalc.models.mace import e3nn_records as e3nn
from gpcalc.models.mace.e3nn_records import expect
from gpcalc.models.mace.known import INTERACTIONS, TOP_LEVEL
from gpcalc.models.mace.network import Mace
from gpcalc.models.reading import ReaderOptions, choose_head, element_slots, finite
from gpcalc.nn.equivariant.contraction import Contraction
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.perceptron import Perceptron
from gpcalc.nn.equivariant.radial import AgnesiTransform, PolynomialEnvelope, RadialNetwork
from gpcalc.nn.equivariant.repulsion import Repulsion

_UNUSED = Activation("silu", 1.0)  # by a perceptron of one matrix


def mace_contents(content: bytes | memoryview, options: ReaderOptions) -> Record:
    """Return the pickled module as inert records."""
    try:
        return read_records(content)
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError("it is a truncated or damaged MACE model") from error


def build_mace(model: Record, options: ReaderOptions) -> Mace:
    """Return the network in float64."""
    return _Reader(expect(model, "mace", "MACE", "ScaleShiftMACE"), options.head).network()


def _refusal(feature: str) -> ModelError:
    return ModelError(f"it uses {feature}, which gpcalc does not implement")


class _Reader:
    def __init__(self, model: Record, head: str | None) -> None:
        self._model, self._embedding = model, model["radial_embedding"]
        for name in sorted(model.children().keys()):  # first, since such a part explains what else is missing
            if not re.fullmatch(TOP_LEVEL, name):
                raise _refusal(f"the MACE module {name}")
        if not self._embedding.get("apply_cutoff", True):
            raise _refusal("apply_cutoff=False")
        harmonics = model["spherical_harmonics"]
        if not harmonics["normalize"] or harmonics["normalization"] != "component":
            raise _refusal("harmonics that are not normalised by component")
        self._head = choose_head(head, model.get("heads", ["Default"]))
        self._numbers = [int(number) for number in model["atomic_numbers"]]
        self._slots = element_slots({number: index for index, number in enumerate(self._numbers)})

    def network(self) -> Mace:
        model = self._model
        interactions, products, readouts = (
            list(model[n].children().values()) for n in ("interactions", "products", "readouts")
        )
        embedding = e3nn.linear(model["node_embedding"]["linear"]).matrices[0].detach()[self._slots]
        entries = [nn.Embedding.from_pretrained(embedding, freeze=False), *[None] * (len(interactions) - 1)]
        blocks = [self._block(*parts) for parts in zip(entries, interactions, products, strict=True)]
        places = [len(blocks) - 1] if len(readouts) == 1 else range(len(readouts))

        scale, shift = 1.0, 0.0
        if model.kind == "ScaleShiftMACE":
            by_head = (e3nn.weights(model["scale_shift"], name).flatten() for name in ("scale", "shift"))
            scale, shift = (float(values[self._head if len(values) > 1 else 0]) for values in by_head)
        references = e3nn.weights(model["atomic_energies_fn"], "atomic_energies").reshape(-1, len(self._numbers))
        return Mace(
            float(model["r_max"]),
            self._numbers,
            blocks,
            readouts={place: self._readout(readout) for place, readout in zip(places, readouts, strict=True)},
            densities=self._densities(interactions),
            repulsion=self._repulsion(),
            scale=scale,
            shift=references[self._head][self._slots] + shift,
        )

    def _block(self, entry: nn.Embedding | None, interaction: Record, product: Record) -> Interaction:
        expect(interaction, "mace", *INTERACTIONS)
        before, after = e3nn.linear(interaction["linear_up"]), e3nn.linear(interaction["linear"])
        convolution, factors = e3nn.convolution(interaction["conv_tp"])
        matrices, activation = e3nn.perceptron_matrices(interaction["conv_tp_weights"])
        # MACE's edge vectors point from the sender to the receiver.
        factors = factors * conventions.by_weight(convolution, [(-1) ** path.degree for path in convolution.paths])
        divisor = 1.0 if "Density" in interaction.kind else float(interaction["avg_num_neighbors"])
        radial = self._radial([*matrices[:-1], matrices[-1] * factors / divisor], activation or _UNUSED)

        # The file may order its message blocks differently.
        by_irrep = {after.spec.inputs[i].irrep: m for (i, _), m in zip(after.spec.pairs, after.matrices, strict=True)}
        spec = LinearSpec(convolution.messages, after.spec.outputs)
        shared = [by_irrep[spec.inputs[i].irrep].detach() for i, _ in spec.pairs]
        by_element = e3nn.linear(interaction["skip_tp"], self._slots)
        contraction, mixing = self._product(product, spec.outputs)
        skip = Linear.zero(before.spec.inputs, mixing.spec.outputs)
        if "Residual" in interaction.kind:
            after, skip = Linear(spec, shared), by_element if product["use_sc"] else skip
        else:  # the element's matrices follow the shared ones, so they are folded together
            folded = [m @ by_element.matrices[o].detach() for m, (_, o) in zip(shared, spec.pairs, strict=True)]
            after = Linear(spec, folded, slots=self._slots)
        return Interaction(entry or [], before, convolution, radial, after, skip, update=[contraction, mixing])

    def _radial(self, matrices: list[Tensor], activation: Activation) -> RadialNetwork:
        bessel = expect(self._embedding["bessel_fn"], "mace", "BesselBasis")
        fading = expect(self._embedding["cutoff_fn"], "mace", "PolynomialCutoff")
        transform = None
        if (record := self._embedding.get("distance_transform")) is not None:
            a, q, p = (float(expect(record, "mace", "AgnesiTransform")[name]) for name in "aqp")
            transform = AgnesiTransform(a, q, p, _floats(record, "covalent_radii"))
        perceptron = Perceptron([matrices[0] * float(bessel["prefactor"]), *matrices[1:]], activation)
        envelope = PolynomialEnvelope(float(fading["r_max"]), int(fading["p"]))
        return RadialNetwork(e3nn.weights(bessel, "bessel_weights"), envelope, perceptron, transform)

    def _densities(self, interactions: list[Record]) -> Interaction | None:
        """Σ_edges tanh(f(r)²) for each block, as a convolution of ones. f is zero for a block that has none."""
        columns = {
            index: e3nn.perceptron_matrices(interaction["density_fn"])[0]
            for index, interaction in enumerate(interactions)
            if "Density" in interaction.kind
        }
        if not columns:
            return None
        irreps, identity = conventions.scalars(len(interactions)), torch.eye(len(interactions)).double()
        matrix = sum(column * identity[index] for index, (column,) in columns.items())
        radial = self._radial([torch.as_tensor(matrix), identity.clone()], Activation("tanh_of_square", 1.0))
        ones = nn.Embedding.from_pretrained(torch.ones(len(self._slots), len(interactions)).double())
        before, after = (Linear(LinearSpec(irreps, irreps), [identity.clone()]) for _ in range(2))
        convolution = ConvolutionSpec(irreps, (Path(0, 0, SCALAR),))
        return Interaction(ones, before, convolution, radial, after, Linear.zero(irreps, irreps))

    def _product(self, product: Record, inputs: Irreps) -> tuple[Contraction, Linear]:
        """The file's coupling tensors are summed over the orders of their indices, which leaves distinct monomials."""
        linear = e3nn.linear(expect(product, "mace", "EquivariantProductBasisBlock")["linear"])
        contractions = expect(product["symmetric_contractions"], "mace", "SymmetricContraction")["contractions"]
        components, first_output = width(inputs) // inputs[0].channels, 0
        terms, bases, weights = [], [], []
        for contraction, (_, irrep) in zip(contractions.children().values(), linear.spec.inputs, strict=True):
            for order in range(1, contraction["correlation"] + 1):
                values, coupling = _contraction_terms(contraction, order)
                weights.append(values)
                if coupling.any():
                    found, basis = _monomials(coupling.reshape(irrep.size, *[components] * order, values.shape[1]))
                    terms += [Term(tuple(factors), first_output + output) for output, *factors in found.tolist()]
                bases.append(basis if coupling.any() else torch.zeros(0, values.shape[1]).double())
            first_output += irrep.size
        ranking = sorted(range(len(terms)), key=lambda n: (terms[n].factors[:-1], terms[n]))
        spec = ContractionSpec(inputs, linear.spec.inputs, tuple(terms[n] for n in ranking))
        slots = 0 * self._slots if product.get("use_agnostic_product") else self._slots
        return Contraction(spec, torch.block_diag(*bases)[ranking], torch.cat(weights, dim=1), slots), linear

    def _readout(self, readout: Record) -> Perceptron:
        if expect(readout, "mace", "LinearReadoutBlock", "NonLinearReadoutBlock").kind == "LinearReadoutBlock":
            matrix = e3nn.linear(readout["linear"]).matrices[0].detach()
            return Perceptron([matrix[:, [self._head]]], _UNUSED)
        first, second = (e3nn.linear(readout[name]).matrices[0].detach() for name in ("linear_1", "linear_2"))
        own = torch.arange(len(second)).view(readout.get("num_heads", 1), -1)[self._head]  # each head has its share
        (activation,) = readout["non_linearity"]["acts"].children().values()
        return Perceptron([first[:, own], second[own][:, [self._head]]], e3nn.activation(activation))

    def _repulsion(self) -> Repulsion | None:
        if self._model.get("pair_repulsion") is None:
            return None
        record = expect(self._model["pair_repulsion_fn"], "mace", "ZBLBasis")
        screening = _floats(record, "c"), float(record["a_prefactor"]), float(record["a_exp"])
        return Repulsion(*screening, int(record["p"]), _floats(record, "covalent_radii"))


def _floats(record: Record, name: str) -> tuple[float, ...]:
    return tuple(e3nn.weights(record, name).tolist())


def _contraction_terms(contraction: Record, order: int) -> tuple[Tensor, Tensor]:
    """The weights and the coupling tensor of the products of `order` factors."""
    highest, weights = contraction["correlation"], contraction["weights"]
    if not contraction.get("element_dependent", True):
        raise _refusal("element_dependent=False")
    if weights.kind == "ParameterDict":  # until the end of 2022
        values = e3nn.weights(weights, str(order))
    elif order == highest:
        values = e3nn.weights(contraction, "weights_max")
    else:
        values = e3nn.weights(weights, str(highest - 1 - order))
    if by_order := contraction.get("U_tensors"):  # before they were buffers
        return values, finite("Contraction.U_tensors", by_order[order])
    return values, e3nn.weights(contraction, f"U_matrix_{order}")


def _monomials(coupling: Tensor) -> tuple[Tensor, Tensor]:
    """[output, *inputs, couplings] → rows of (output, ascending inputs), and [rows, couplings]."""
    indices = coupling.any(dim=-1).nonzero()
    keys, rows = torch.cat([indices[:, :1], indices[:, 1:].sort().values], dim=1).unique(dim=0, return_inverse=True)
    basis = coupling.new_zeros(len(keys), coupling.shape[-1]).index_add(0, rows, coupling[tuple(indices.T)])
    kept = basis.abs().amax(dim=1) > 1e-6 * basis.abs().max()  # the rest cancel, up to the file's rounding
    return keys[kept], basis[kept]

"""Build the network from a checkpoint that `sevenn` wrote.

e3nn's normalisation is folded into the weights, and the chosen modality into the biases.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.catalogue.recognise import unknown_family_error
from gpcalc.errors import ModelError
from gpcalc.kernels.irreps import SCALAR, Block, Irrep, Irreps, parse_irreps, products, width
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.models import conventions
from gpcalc.models.conventions import scalars
from gpcalc.models.gated_network import GatedNetwork
from gpcalc.models.io.torch_file import read_torch_file
from gpcalc.models.reading import ReaderOptions, choose_head, element_slots, finite
from gpcalc.models.sevennet.options import Options
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.interaction import Interaction, Readout
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.operation import AtomValues
from gpcalc.nn.equivariant.perceptron import Perceptron
from gpcalc.nn.equivariant.radial import RadialNetwork

_OLD_NAMES = {
    "EdgeEmbedding": "edge_embedding",
    "reducing nn input to hidden": "reduce_input_to_hidden",
    "reducing nn hidden to energy": "reduce_hidden_to_energy",
    "denumerator": "denominator",
    " ": "_",
}


def sevennet_contents(content: bytes | memoryview, options: ReaderOptions) -> dict[str, Any]:
    """Return the checkpoint's configuration and weights, without the state of its training."""
    checkpoint = read_torch_file(bytes(content))
    if not (isinstance(checkpoint, dict) and "config" in checkpoint and "model_state_dict" in checkpoint):
        raise unknown_family_error()  # the driver saw only that these words are somewhere in the file
    return {"config": checkpoint["config"], "model_state_dict": checkpoint["model_state_dict"]}


def build_sevennet(contents: dict[str, Any], options: ReaderOptions) -> GatedNetwork:
    """Return the network in float64."""
    weights = {
        re.sub("|".join(_OLD_NAMES), lambda match: _OLD_NAMES[match[0]], name): value
        for name, value in contents["model_state_dict"].items()
    }
    return _Reader(Options(contents["config"]), weights, options.head).network()


class _Reader:
    def __init__(self, options: Options, weights: dict[str, Tensor], head: str | None) -> None:
        self._options, self._weights = options, weights
        self._unread = {name for name, value in weights.items() if value.numel() and "output_mask" not in name}
        odd = -1 if options["is_parity"] else 1
        self._harmonics = [Irrep(degree, odd**degree) for degree in range(options.max_degree("lmax_edge") + 1)]
        self._types = {int(number): int(index) for number, index in options["_type_map"].items()}
        self._slots = element_slots(self._types)
        modalities = options["_modal_map"] if options["use_modality"] else {}
        self._modalities = sorted(modalities, key=lambda name: modalities[name])
        self._modality = choose_head(head, self._modalities)

    def _take(self, name: str) -> Tensor:
        self._unread.discard(name)
        return finite(name, self._weights[name])

    def network(self) -> GatedNetwork:
        options = self._options
        manual = options["irreps_manual"] and [self._manual_irreps(text) for text in options["irreps_manual"]]
        irreps = manual[0] if manual else scalars(options["channel"])
        embed = self._linear("onehot_to_feature_x", scalars(len(self._types)), irreps, "use_modal_node_embedding")
        embedding = embed(torch.eye(len(self._types), dtype=torch.float64)[self._slots], self._slots).detach()

        blocks = []
        entry: list[Gate] | nn.Embedding = nn.Embedding.from_pretrained(embedding, freeze=False)
        for index in range(options["num_convolution_layer"]):
            last = index == options["num_convolution_layer"] - 1
            reachable = {o for _, a in irreps for b in self._harmonics for o in products(a, b)}
            allowed = {irrep for irrep in reachable if not last or irrep.parity == 1}
            if manual:
                outputs = manual[index + 1]
            else:
                limit = 0 if last else options.max_degree("lmax_node")
                outputs = tuple(Block(options["channel"], irrep) for irrep in sorted(allowed) if irrep.degree <= limit)
            limit = max(irrep.degree for _, irrep in outputs)
            for_scalars = {
                ir.parity: options.gate_activation("act_scalar", ir.parity) for _, ir in outputs if not ir.degree
            }
            gate = Gate(conventions.gate_for(outputs, for_scalars, options.gate_activation("act_gate", 1)))
            messages = {irrep for irrep in allowed if irrep.degree <= limit}
            blocks.append(self._interaction(index, entry, irreps, messages, gate.spec.inputs))
            entry = [gate]
            irreps = gate.spec.outputs

        scale, shift = map(self._by_element, ("scale", "shift"))
        linear, perceptron = self._readout(irreps)
        if self._unread:
            raise ModelError(f"it holds weights that gpcalc would not use: {', '.join(sorted(self._unread))}")
        return GatedNetwork(
            float(options["cutoff"]), list(self._types), blocks, Readout([gate], linear), scale, shift, perceptron
        )

    def _by_element(self, name: str) -> Tensor:
        values = self._take(f"rescale_atomic_energy.{name}")
        values = values[self._modality] if values.dim() == 2 else values
        return values.expand(len(self._types))[self._slots]  # one value may serve all elements

    @staticmethod
    def _manual_irreps(text: str) -> Irreps:
        irreps = parse_irreps(text)
        if len({block.irrep for block in irreps}) < len(irreps):
            raise ModelError(f"its irreps_manual repeats an irrep in {text!r}, which gpcalc does not implement")
        return irreps

    def _linear(self, name: str, inputs: Irreps, outputs: Irreps, modal_option: str | None = None) -> Linear:
        """With the option on, the input has further scalars: the modality, one-hot."""
        spec, channels = LinearSpec(inputs, outputs), {irrep: count for count, irrep in outputs}.get(SCALAR, 0)
        modal = len(self._modalities) if modal_option and self._modalities and self._options[modal_option] else 0
        shapes = [(inputs[i].channels, outputs[o].channels) for i, o in spec.pairs] + [(modal, channels)]
        flat = self._take(f"{name}.linear.weight").split([math.prod(shape) for shape in shapes])
        *matrices, by_modality = (part.view(shape) for part, shape in zip(flat, shapes, strict=True))
        fan_in = {irrep: count for count, irrep in inputs}
        fan_in[SCALAR] = fan_in.get(SCALAR, 0) + modal
        matrices = [m / math.sqrt(fan_in[inputs[i].irrep]) for m, (i, _) in zip(matrices, spec.pairs, strict=True)]

        biases = [by_modality[self._modality] / math.sqrt(fan_in[SCALAR])] if by_modality.numel() else []
        if channels and self._options["use_bias_in_linear"] and "self_connection" not in name:
            biases.append(self._take(f"{name}.linear.bias").view(channels))
        return Linear(spec, matrices, torch.stack(biases).sum(dim=0) if biases else None)

    def _skip(self, index: int, inputs: Irreps, outputs: Irreps) -> Linear:
        name = f"{index}_self_connection_intro"
        if self._options.self_connection(index) == "linear":
            return self._linear(name, inputs, outputs)
        spec, elements = LinearSpec(inputs, outputs), len(self._types)
        shapes = [(inputs[i].channels, elements, outputs[o].channels) for i, o in spec.pairs]
        flat = self._take(f"{name}.fc_tensor_product.weight").split([math.prod(shape) for shape in shapes])
        stacks = [
            part.view(s).swapaxes(0, 1) / math.sqrt(s[0] * elements) for part, s in zip(flat, shapes, strict=True)
        ]
        return Linear(spec, [stack.contiguous() for stack in stacks], slots=self._slots)

    def _matrices(self, name: str, hidden_layers: int) -> list[Tensor]:
        matrices = [self._take(f"{name}.layer{layer}.weight") for layer in range(hidden_layers + 1)]
        return [matrix / math.sqrt(len(matrix)) for matrix in matrices]

    def _readout(self, irreps: Irreps) -> tuple[Linear, Perceptron | None]:
        options = self._options
        if options["readout_as_fcn"]:
            matrices = self._matrices("readout_FCN.fcn", len(options["readout_fcn_hidden_neurons"]))
            identity = Linear(LinearSpec(irreps, irreps), [torch.eye(block.channels).double() for block in irreps])
            return identity, Perceptron(matrices, options.activation("readout_fcn_activation"))
        hidden = scalars(width(irreps) // 2)
        first = self._linear("reduce_input_to_hidden", irreps, hidden, "use_modal_output_block")
        second = self._linear("reduce_hidden_to_energy", hidden, scalars(1))
        bias = None if first.bias is None else second(first.bias[None], AtomValues(self._slots))[0].detach()
        return Linear(LinearSpec(irreps, scalars(1)), [(first.matrices[0] @ second.matrices[0]).detach()], bias), None

    def _interaction(
        self, index: int, entry: list[Gate] | nn.Embedding, inputs: Irreps, messages: set[Irrep], outputs: Irreps
    ) -> Interaction:
        paths = conventions.all_paths(inputs, self._harmonics, messages)
        if self._options.sorted_paths:
            paths.sort(key=lambda path: path.output)
        convolution = ConvolutionSpec(inputs, tuple(paths))
        return Interaction(
            entry,
            before=self._linear(f"{index}_self_interaction_1", inputs, inputs, "use_modal_self_inter_intro"),
            convolution=convolution,
            radial=self._radial(f"{index}_convolution", convolution),
            after=self._linear(
                f"{index}_self_interaction_2", convolution.messages, outputs, "use_modal_self_inter_outro"
            ),
            skip=self._skip(index, inputs, outputs),
        )

    def _radial(self, name: str, convolution: ConvolutionSpec) -> RadialNetwork:
        options, prefix = self._options, f"{name}.convolution._compiled_main_left_right."
        stored = {key.removeprefix(prefix): self._take(key) for key in self._weights if key.startswith(prefix)}
        # Checkpoints trained on accelerated kernels hold none, and use today's signs.
        signs = [conventions.coupling_sign(convolution, path, stored) if stored else 1 for path in convolution.paths]
        matrices = self._matrices(f"{name}.weight_nn", len(options["weight_nn_hidden_neurons"]))
        matrices[0] = matrices[0] * 2 / options["cutoff"]
        matrices[-1] = matrices[-1] * conventions.by_weight(convolution, signs) / self._take(f"{name}.denominator")
        powers = 1
        if not options["_normalize_sph"]:  # the harmonics are then those of the direction, times r to their degree
            degrees = conventions.by_weight(convolution, [path.degree for path in convolution.paths])
            powers = convolution.max_degree + 1
            matrices[-1] = torch.cat([matrices[-1] * (degrees == power) for power in range(powers)])
        frequencies, perceptron = (
            self._take("edge_embedding.basis_function.coeffs"),
            Perceptron(matrices, options.activation("act_radial")),
        )
        return RadialNetwork(frequencies, options.envelope(), perceptron, powers=powers)

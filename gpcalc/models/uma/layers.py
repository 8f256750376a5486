"""Build the layers of `nn/escn/` from the weights, under fairchem's names for them."""

from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.ops.escn.spec import Component, EscnSpec
from gpcalc.models.uma.outputs import Output
from gpcalc.models.uma.weights import Weights, perceptron
from gpcalc.nn.escn.atomwise import GridFeedForward, LinearByDegree, Norm, SpectralFeedForward
from gpcalc.nn.escn.edges import EdgeEncoder
from gpcalc.nn.escn.grid import Grid
from gpcalc.nn.escn.messages import EdgeEmbedding, Messages, So2Convolution
from gpcalc.nn.escn.stack import Block, EscnStack, Readout


def build_stack(spec: EscnSpec, options: dict[str, Any], weights: Weights, output: Output) -> EscnStack:
    layers = _Layers(spec, weights)

    def by_element(name: str, channels: int) -> Tensor:
        return _by_atomic_number(weights.take(f"backbone.{name}.weight", options["max_num_elements"], channels))

    encoder = EdgeEncoder(
        spec,
        of_sender=by_element("source_embedding", spec.edge_channels),
        of_receiver=by_element("target_embedding", spec.edge_channels),
        most_neighbours=options["max_neighbors"] or 0,
    )
    radial = layers.radial("backbone.edge_degree_embedding.rad_func", (spec.max_degree + 1) * spec.channels)
    shift = _by_atomic_number(output.shift[:, None])[:, 0]
    return EscnStack(
        elements=by_element("sphere_embedding", spec.channels),
        encoder=encoder,
        embedding=EdgeEmbedding(spec, radial),
        blocks=[layers.block(f"backbone.blocks.{index}") for index in range(options["num_layers"])],
        readout=Readout(layers.norm("backbone.norm"), output.perceptron, output.scale, output.offset, shift),
        balances=bool(options["charge_balanced_channels"] or options["spin_balanced_channels"]),
    )


def _by_atomic_number(table: Tensor) -> Tensor:
    """With exactly one row for each, since kernels take all tables in that size."""
    return nn.functional.pad(table, (0, 0, 0, ATOMIC_NUMBERS - len(table)))


class _Layers:
    """Each method builds the layer whose weights' names begin with `name`."""

    def __init__(self, spec: EscnSpec, weights: Weights) -> None:
        self._spec = spec
        self._weights = weights

    def block(self, name: str) -> Block:
        feed_forward = self._spectral if self._spec.feed_forward == "spectral" else self._on_grid
        return Block(
            first_norm=self.norm(f"{name}.norm_1"),
            messages=self._messages(f"{name}.edge_wise"),
            second_norm=self.norm(f"{name}.norm_2"),
            feed_forward=feed_forward(f"{name}.atom_wise"),
        )

    def norm(self, name: str) -> Norm:
        spec = self._spec
        take = self._weights.take
        if spec.norm != "layer_norm_sh":
            gain = take(f"{name}.affine_weight", spec.max_degree + 1, spec.channels)
            return Norm(spec, gain, take(f"{name}.affine_bias", spec.channels))
        of_scalars = take(f"{name}.norm_l0.weight", spec.channels)
        gain = torch.cat([of_scalars[None], take(f"{name}.affine_weight", spec.max_degree, spec.channels)])
        return Norm(spec, gain, take(f"{name}.norm_l0.bias", spec.channels))

    def radial(self, name: str, outputs: int) -> nn.Sequential:
        width = self._spec.edge_channels
        inputs = self._spec.gaussians + 2 * width
        network = nn.Sequential()
        for _ in range(2):
            network.append(self._weights.linear(f"{name}.net.{len(network)}", inputs, width))
            norm = nn.LayerNorm(width)
            norm.weight.data = self._weights.take(f"{name}.net.{len(network)}.weight", width)
            norm.bias.data = self._weights.take(f"{name}.net.{len(network)}.bias", width)
            network.extend([norm, nn.SiLU()])
            inputs = width
        return network.append(self._weights.linear(f"{name}.net.{len(network)}", width, outputs))

    def _messages(self, name: str) -> Messages:
        spec = self._spec
        both_ends = 2 * spec.channels
        radial_outputs = both_ends * sum(len(spec.degrees(order)) for order in range(spec.max_order + 1))
        return Messages(
            spec,
            radial=self.radial(f"{name}.so2_conv_1.rad_func", radial_outputs),
            first=self._convolution(f"{name}.so2_conv_1", both_ends, spec.hidden_channels, gates=spec.gates),
            second=self._convolution(f"{name}.so2_conv_2", spec.hidden_channels, spec.channels, gates=0),
            grid=Grid(spec, spec.edge_components, self._weights.dtype) if spec.activation == "s2" else None,
        )

    def _convolution(self, name: str, inputs: int, outputs: int, gates: int) -> So2Convolution:
        """The last three count channels, and the gates for each."""
        spec = self._spec
        count = len(spec.degrees())
        layers = [self._weights.linear(f"{name}.fc_m0", count * inputs, (gates + count) * outputs)]
        for order in range(1, spec.max_order + 1):
            count = len(spec.degrees(order))
            layer_name = f"{name}.so2_m_conv.{order - 1}.fc"
            layers.append(self._weights.linear(layer_name, count * inputs, 2 * count * outputs, biased=False))
        return So2Convolution(spec, layers, outputs)

    def _spectral(self, name: str) -> SpectralFeedForward:
        spec = self._spec

        def by_degree(part: str, inputs: int, outputs: int) -> LinearByDegree:
            weight = self._weights.take(f"{name}.{part}.weight", spec.max_degree + 1, outputs, inputs)
            return LinearByDegree(weight, self._weights.take(f"{name}.{part}.bias", outputs))

        return SpectralFeedForward(
            gates=self._weights.linear(f"{name}.scalar_mlp.0", spec.channels, spec.max_degree * spec.hidden_channels),
            widen=by_degree("so3_linear_1", spec.channels, spec.hidden_channels),
            narrow=by_degree("so3_linear_2", spec.hidden_channels, spec.channels),
        )

    def _on_grid(self, name: str) -> GridFeedForward:
        spec = self._spec
        widths = [spec.channels, spec.hidden_channels, spec.hidden_channels, spec.channels]
        layers = [
            self._weights.linear(f"{name}.grid_mlp.{2 * index}", widths[index], widths[index + 1], biased=False)
            for index in range(3)
        ]
        components = [Component(degree, order) for degree in spec.degrees() for order in range(-degree, degree + 1)]
        return GridFeedForward(Grid(spec, components, self._weights.dtype), perceptron(layers))

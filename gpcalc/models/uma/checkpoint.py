"""From a fairchem checkpoint to the model. It imports nothing of fairchem, and runs no code from the file."""

from typing import Any

import numpy as np
import torch

from gpcalc.catalogue import isolated_atoms
from gpcalc.catalogue.experts import take_experts
from gpcalc.catalogue.fairchem import WEIGHTS, read_fairchem
from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.models.reading import ReaderOptions, choose_head
from gpcalc.models.uma.conditions import Conditioner, Router
from gpcalc.models.uma.layers import build_stack
from gpcalc.models.uma.network import Mixtures, Uma
from gpcalc.models.uma.options import backbone_options, spec_of
from gpcalc.models.uma.outputs import datasets_with_energies, read_output
from gpcalc.models.uma.weights import Weights


def uma_contents(content: bytes | memoryview, options: ReaderOptions) -> dict[str, Any]:
    """Return the whole file's contents, with all experts. Ranks get less from their driver, and do not come here."""
    contents = read_fairchem(content)
    contents[WEIGHTS] = {name: torch.from_numpy(np.array(values)) for name, values in contents[WEIGHTS].items()}
    return contents


def build_uma(contents: dict[str, Any], reader_options: ReaderOptions) -> Uma:
    """Return the network for one data set, in the dtype that was asked for."""
    config = contents["model_config"]
    options = backbone_options(config)
    datasets = datasets_with_energies(contents["tasks_config"])
    dataset = datasets[choose_head(reader_options.head, datasets)]

    experts = take_experts(contents)
    weights = Weights(contents[WEIGHTS], reader_options.dtype, options["num_experts"])
    output = read_output(contents, options, weights, dataset)
    stack = build_stack(spec_of(options), options, weights, output)
    conditioner = Conditioner(options, weights, dataset)
    mixtures = None
    if options["num_experts"]:
        names = {id(values): name for name, values in stack.named_parameters()}
        layers = {mixture: names[id(values)] for mixture, values in weights.mixtures.items()}
        mixtures = Mixtures(Router(options, weights), layers, experts)
    weights.refuse_unused()

    table = contents.get(isolated_atoms.KEY, {}).get(dataset, {})
    return Uma(
        stack,
        elements=range(1, min(options["max_num_elements"], len(output.shift), ATOMIC_NUMBERS)),
        dataset=dataset,
        conditioner=conditioner,
        mixtures=mixtures if weights.mixtures else None,
        isolated_atoms=None if config.get("supports_single_atoms") else table,
    )

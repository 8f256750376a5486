"""Turn a model's bytes into a term that is ready to run on this rank's device."""

from typing import Any, cast

import torch

from gpcalc.catalogue.source import Checkpoint, ModelSource
from gpcalc.graph.workspace import Workspace
from gpcalc.models.contract import move
from gpcalc.models.load import load_model
from gpcalc.nn.fusable import Fusable
from gpcalc.rank.planned_term import PlannedTerm
from gpcalc.rank.terms import ModelTerm


def load_model_term(
    source: ModelSource | Checkpoint,
    dtype: torch.dtype,
    head: str | None,
    trust_checkpoint: bool,
    workspace: Workspace,
    rank: int,
) -> ModelTerm:
    """Load a model onto the workspace's device, and compile its kernels if the workspace uses fused ones.

    Raises:
        GPCalcError: If the model cannot be read, breaks the contract, or has no such head.
    """
    model = move(load_model(source, dtype, head, trust_checkpoint), workspace.device)
    is_built_in = isinstance(source, Checkpoint) or not source.is_module
    layers = [layer for layer in model.modules() if isinstance(layer, Fusable)]
    for layer in layers:
        layer.sealed = is_built_in  # no code of the user's can reach a checkpoint's weights
    if is_built_in and hasattr(model, "stack"):
        stack = cast(Any, model).stack()
        return PlannedTerm(model, stack, dtype, workspace, rank) if workspace.fused else ModelTerm(model, stack)
    if workspace.fused:
        _compile(layers, workspace, rank)
    return ModelTerm(model)


def _compile(layers: list[Fusable], workspace: Workspace, rank: int) -> None:
    """Make each layer's fused form. Each rank starts at another layer, so they fill a cold cache for each other."""
    for index in range(len(layers)):
        layer = layers[(index + rank) % len(layers)]
        layer.fused(workspace)
        workspace.meter.tick()  # the driver sees progress

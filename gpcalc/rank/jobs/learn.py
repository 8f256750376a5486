"""The learn job: find the results of labelled structures and the gradient of their loss, and write a trained model."""

import torch

from gpcalc.errors import GPCalcError
from gpcalc.models.tuned import TunedModel
from gpcalc.protocol.messages import BeginTraining, Export, Idle, Learn, Learned, Trainable
from gpcalc.rank import memory
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.state import RankState
from gpcalc.rank.trainer import Trainer


def begin(state: RankState, request: BeginTraining) -> Trainable | None:
    """Read the model for training. Only rank 0 describes it."""
    dtype = getattr(torch, state.settings.dtype)
    try:
        assert not isinstance(state.settings.head, list), "a committee is not trained"
        model = TunedModel(request.source, state.settings.head, dtype, state.evaluator.workspace.device)
    except GPCalcError as error:
        raise Refusal(error) from None
    state.trainer = Trainer(model, state.evaluator, dtype)
    if state.link.rank > 0:
        return None
    return Trainable(
        weights=model.flat(),
        sizes={name: values.numel() for name, values in model.parameters.items()},
        learning_rate=model.tuning.learning_rate,
        has_makers_format=model.tuning.write_for_makers is not None,
        training_bytes=memory.training_bytes(state.evaluator, state.models[0].stack(), dtype.itemsize),
    )


def run(state: RankState, request: Learn) -> Learned:
    assert state.trainer is not None
    return state.trainer.learn(request)


def idle(state: RankState, request: Idle) -> None:
    """Every rank must get a request, even if there is no work for it."""


def export(state: RankState, request: Export) -> bytes:
    assert state.trainer is not None
    shifts = torch.from_numpy(request.shifts)
    return state.trainer.model.to_file(request.weights, shifts, request.origin, request.details, request.for_makers)

"""The start job: join the other ranks, load the model, and tell the driver what it needs to know about it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gpcalc.backends.choice import make_workspace
from gpcalc.catalogue.functionals import resolve_dispersion
from gpcalc.catalogue.source import Checkpoint, ModelSource
from gpcalc.errors import GPCalcError
from gpcalc.graph.workspace import Workspace
from gpcalc.models.dispersion.term import DispersionTerm
from gpcalc.protocol.messages import Gpu, Ready, Start
from gpcalc.protocol.settings import Settings
from gpcalc.rank import device as devices
from gpcalc.rank import memory, nccl
from gpcalc.rank.committee_term import CommitteeTerm
from gpcalc.rank.evaluator import Evaluator
from gpcalc.rank.loading import load_model_term
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.state import RankState
from gpcalc.rank.terms import D3Term, Term
from gpcalc.transport.link import Link
from gpcalc.transport.post import Post


def run(state: RankState, request: Start) -> Ready:
    """Fill in `state` for all later jobs.

    Raises:
        Refusal: If any rank lacks its device, or cannot load the model.
    """
    settings = request.settings
    state.settings = settings
    state.driver.timeout = settings.timeout
    _set_up_torch(request.threads, getattr(torch, settings.dtype))
    if request.ranks > 1:
        _join_ranks(state, request)

    with refused_together(state.link):
        device = devices.open_device(request.device, settings.tf32)
        workspace = make_workspace(
            fused=settings.kernels == "fused", threads=request.threads, meter=state.meter, device=device
        )
        state.models, state.evaluator = load(request.sources, settings, state.link, workspace)

    gpu = _join_gpus(state, device)
    workspace.free_memory = devices.share_of_free_memory(device, state.link)
    return describe(state.evaluator, settings, gpu)


@contextlib.contextmanager
def refused_together(link: Link) -> Iterator[None]:
    """Hosts may differ in their GPUs and packages, so a rank that fails in the block tells the others."""
    fault = None
    try:
        yield
    except GPCalcError as error:
        fault = error
    faults = link.gather_texts(str(fault or ""))
    if any(faults):
        raise Refusal(fault)


def load(
    sources: Sequence[ModelSource | Checkpoint], settings: Settings, link: Link, workspace: Workspace
) -> tuple[list[Any], Evaluator]:
    """Return the torch modules, and the evaluator of their mean and of any dispersion."""
    dtype = getattr(torch, settings.dtype)
    heads = settings.head if isinstance(settings.head, list) else [settings.head] * len(sources)
    models = [
        load_model_term(source, dtype, head, settings.trust_checkpoint, workspace, link.rank)
        for source, head in zip(sources, heads, strict=True)
    ]
    terms: list[Term] = [models[0] if len(models) == 1 else CommitteeTerm(models)]
    parameters = resolve_dispersion(settings.dispersion)
    if parameters is not None:
        terms.append(D3Term(DispersionTerm(parameters, workspace)))
    return [model.model for model in models], Evaluator(terms, settings.skin, dtype, link, workspace)


def describe(evaluator: Evaluator, settings: Settings, gpu: Gpu | None) -> Ready:
    bytes_per_real = getattr(torch, settings.dtype).itemsize
    return Ready(
        cutoff=evaluator.cutoff,
        hops=evaluator.hops,
        elements=evaluator.elements,
        info_keys=evaluator.info_keys,
        step_bytes=memory.step_bytes(evaluator, fused=settings.kernels == "fused", bytes_per_real=bytes_per_real),
        hessian_bytes=memory.hessian_bytes(evaluator, bytes_per_real=bytes_per_real),
        gpu=gpu,
    )


def _set_up_torch(threads: int, dtype: torch.dtype) -> None:
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    torch.set_flush_denormal(True)  # trained weights decay to denormals, which are a hundred times slower
    torch.manual_seed(0)


def _join_ranks(state: RankState, request: Start) -> None:
    post = Post(request.rank, request.mailboxes, state.meter) if request.mailboxes else None
    with state.meter.phase("waiting"):  # when this is over, every rank has made its post
        group = state.store.join(request.rank, request.ranks)
    state.link = Link(group, state.meter, post)


def _join_gpus(state: RankState, device: torch.device) -> Gpu | None:
    """Connect the ranks' GPUs directly where that is possible, and describe this rank's GPU if it has one."""
    name = devices.gpu_name(device)
    all_names = state.link.gather_texts(name)
    if nccl.nccl_suits(all_names):
        nccl.join_gpus(state.link, state.store, device, patience=state.settings.timeout)
    if not name:
        return None
    return Gpu(name, devices.free_memory(device, sharers=all_names.count(name)))

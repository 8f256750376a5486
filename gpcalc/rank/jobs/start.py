"""The start job: join the other ranks, load the model, and tell the driver what it needs to know about it."""

import torch

from gpcalc.backends.choice import make_workspace
from gpcalc.catalogue.functionals import resolve_dispersion
from gpcalc.errors import GPCalcError
from gpcalc.models.dispersion.term import DispersionTerm
from gpcalc.protocol.messages import Gpu, Ready, Start
from gpcalc.rank import device as devices
from gpcalc.rank import memory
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
    dtype = getattr(torch, settings.dtype)
    _set_up_torch(request.threads, dtype)
    if request.ranks > 1:
        _join_ranks(state, request)

    # Hosts may differ in their GPUs and packages, so a rank that fails here tells the others before it gives up.
    fault = None
    try:
        device = devices.open_device(request.device, settings.tf32)
        state.evaluator = _make_evaluator(state, request, dtype, device)
    except GPCalcError as error:
        fault = error
    faults = state.link.gather_texts(str(fault or ""))
    if any(faults):
        raise Refusal(fault)

    gpu = _join_gpus(state, device)
    evaluator = state.evaluator
    evaluator.workspace.free_memory = devices.share_of_free_memory(device, state.link)
    return Ready(
        cutoff=evaluator.cutoff,
        hops=evaluator.hops,
        elements=evaluator.elements,
        info_keys=evaluator.info_keys,
        step_bytes=memory.step_bytes(evaluator, fused=settings.kernels == "fused", bytes_per_real=dtype.itemsize),
        hessian_bytes=memory.hessian_bytes(evaluator, bytes_per_real=dtype.itemsize),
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


def _make_evaluator(state: RankState, request: Start, dtype: torch.dtype, device: torch.device) -> Evaluator:
    """Make the list of terms that the settings ask for, and their evaluator."""
    settings = request.settings
    workspace = make_workspace(
        fused=settings.kernels == "fused", threads=request.threads, meter=state.meter, device=device
    )
    model = load_model_term(
        request.source,
        dtype=dtype,
        head=settings.head,
        trust_checkpoint=settings.trust_checkpoint,
        workspace=workspace,
        rank=request.rank,
    )
    state.model = model.model
    terms: list[Term] = [model]
    parameters = resolve_dispersion(settings.dispersion)
    if parameters is not None:
        terms.append(D3Term(DispersionTerm(parameters, state.link, workspace)))
    return Evaluator(terms, skin=settings.skin, dtype=dtype, link=state.link, workspace=workspace)


def _join_gpus(state: RankState, device: torch.device) -> Gpu | None:
    """Connect the ranks' GPUs directly where that is possible, and describe this rank's GPU if it has one."""
    name = devices.gpu_name(device)
    all_names = state.link.gather_texts(name)
    if devices.nccl_suits(all_names):
        state.store.join_gpus(state.link, device)
    if not name:
        return None
    return Gpu(name, devices.free_memory(device, sharers=all_names.count(name)))

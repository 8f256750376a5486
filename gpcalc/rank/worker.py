"""What a rank does with each request."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpcalc.backends.choice import make_geometry, make_peers, make_workspace
from gpcalc.catalogue.functionals import resolve_dispersion
from gpcalc.domain.subdomain import RefusedElsewhere, build_subdomain
from gpcalc.errors import GPCalcError, InputError
from gpcalc.graph.geometry import PlainGeometry
from gpcalc.graph.shard import Shard
from gpcalc.models.contract import known_elements, move
from gpcalc.models.dispersion.references import ELEMENTS
from gpcalc.models.dispersion.term import DISPERSION_BYTES, DispersionTerm
from gpcalc.models.footprint import Footprint
from gpcalc.models.load import load_model
from gpcalc.nn.fusable import Fusable
from gpcalc.protocol.messages import Curve, Ready, Rebuild, Rebuilt, Refused, Start, Step, Stepped
from gpcalc.rank import device as devices
from gpcalc.rank.rendezvous import DriverStore
from gpcalc.rank.stepper import Stepper
from gpcalc.runtime.mailboxes import Post
from gpcalc.runtime.meter import Meter, peak_memory
from gpcalc.transport.link import Link

# What the runtime itself holds, beside the model: positions, lists, forces and edge gradients.
_BYTES_PER_ATOM = 500
_BYTES_PER_EDGE = 18
_INDEX_BYTES_PER_EDGE = 16  # torch's geometry also holds both ends as int64
_REALS_PER_EDGE = 10
_SECOND_ORDER_FACTOR = 2  # the reverse pass keeps its own graph beside the forward one


class Worker:
    _model: Any  # follows the model contract

    def __init__(self, meter: Meter, send: Callable[[object], None], receive: Callable[[], Any]) -> None:
        self._meter, self._store = meter, DriverStore(send, receive)
        self._link = Link(None, meter)
        self._stepper: Stepper | None = None
        self._prepared_for = b""

    @property
    def signature(self) -> int:
        return self._link.signature

    @property
    def peak_memory(self) -> int:
        """The process's, with the outboxes that it shares with other ranks."""
        return peak_memory() + (self._link.post.bytes_held if self._link.post else 0)

    def answer(self, request: Start | Rebuild | Step) -> Ready | Rebuilt | Stepped | np.ndarray | Refused:
        if isinstance(request, Start):
            return self._start(request)
        return self._rebuild(request) if isinstance(request, Rebuild) else self._step(request)

    def _start(self, start: Start) -> Ready | Refused:
        settings = start.settings
        dtype, fused = getattr(torch, settings.dtype), settings.kernels == "fused"
        torch.set_num_threads(start.threads)
        torch.set_default_dtype(dtype)
        torch.set_flush_denormal(True)  # trained weights decay to denormals, which are a hundred times slower
        torch.manual_seed(0)
        if start.ranks > 1:
            post = Post(start.rank, start.mailboxes) if start.mailboxes else None
            with self._meter.phase("waiting"):
                self._link = Link(self._store.join(start.rank, start.ranks), self._meter, post)
        refusal = None
        try:
            device = devices.open_device(start.device, settings.tf32)
            self._skin, self._workspace = settings.skin, make_workspace(fused, start.threads, self._meter, device)
            self._load(start, dtype)
            parameters = resolve_dispersion(settings.dispersion)
            self._dispersion = DispersionTerm(parameters, self._link, self._workspace) if parameters else None
        except GPCalcError as error:  # hosts may differ in their GPUs and packages
            refusal = error
        if any(self._link.gather_texts(str(refusal or ""))):
            return Refused(refusal)

        gpus = self._link.gather_texts(gpu := devices.gpu_name(device))
        if devices.nccl_suits(gpus):
            self._store.join_gpus(self._link, device)
        elements = known_elements(self._model)
        if self._dispersion is not None:
            elements = tuple(number for number in elements if number in ELEMENTS)
        info_keys = tuple(getattr(self._model, "info_keys", ()))
        sizes = self._bytes(fused, dtype.itemsize), self._bytes(False, _SECOND_ORDER_FACTOR * dtype.itemsize)
        memory = (gpu, devices.free_memory(device, gpus.count(gpu))) if gpu else None
        return Ready(self._cutoff, elements, info_keys, *sizes, memory)

    def _load(self, start: Start, dtype: torch.dtype) -> None:
        workspace, settings = self._workspace, start.settings
        self._model = move(load_model(start.source, dtype, settings.head, settings.trust_checkpoint), workspace.device)
        self._cutoff = float(self._model.cutoff)
        self._geometry = make_geometry(self._cutoff, dtype, workspace)
        layers = [layer for layer in self._model.modules() if isinstance(layer, Fusable)]
        for layer in layers:
            layer.sealed = not start.source.is_module  # no code of the user's can reach a checkpoint's weights
        if workspace.fused:
            self._compile(layers, start.rank)

    def _bytes(self, fused: bool, per_real: int) -> tuple[int, int, int]:
        held = self._model.footprint(fused) if hasattr(self._model, "footprint") else Footprint(0, 0, 0)
        per_edge = _BYTES_PER_EDGE + (_REALS_PER_EDGE + held.edge) * per_real
        per_edge += _INDEX_BYTES_PER_EDGE * isinstance(self._geometry, PlainGeometry)
        per_atom = _BYTES_PER_ATOM + DISPERSION_BYTES * (self._dispersion is not None)
        return per_atom + held.owned * per_real, _BYTES_PER_ATOM + held.ghost * per_real, per_edge

    def _compile(self, layers: list[Fusable], rank: int) -> None:
        for index in range(len(layers)):  # starting at different layers, ranks fill a cold cache for each other
            layers[(index + rank) % len(layers)].fused(self._workspace)
            self._meter.ticks += 1

    def _rebuild(self, request: Rebuild) -> Rebuilt | Refused:
        self._stepper, self._composition = None, request.composition
        link, atoms = self._link, (request.ids, request.numbers, request.positions)
        peers = make_peers(link, self._workspace)
        try:
            with self._meter.phase("neighbours"):
                subdomain = build_subdomain(*atoms, request.lattice, request.origin, self._cutoff, self._skin, peers)
        except (InputError, RefusedElsewhere) as error:
            return Refused(error if isinstance(error, InputError) else None)
        self._stepper = Stepper(
            Shard(subdomain, request.composition, self._geometry, link, self._workspace), self._dispersion
        )
        return Rebuilt(subdomain.plan.ghosts, len(subdomain.edge_sites))

    def _step(self, request: Step) -> Stepped | np.ndarray | Refused:
        assert self._stepper is not None, "a Step must follow a Rebuild"
        self._workspace.arena.resize()
        if hasattr(self._model, "prepare"):
            system = pickle.dumps((self._composition, request.info))
            if system != self._prepared_for:
                self._prepared_for = b""
                try:
                    self._model.prepare(dict(self._composition), dict(request.info))
                except InputError as error:  # every rank has the same input
                    return Refused(error)
                self._prepared_for = system
        if isinstance(request, Curve):
            return self._stepper.hessian_products(self._model, request)
        return self._stepper.evaluate(self._model, request)

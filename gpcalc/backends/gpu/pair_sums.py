"""Sums over pairs on a GPU. A group of receivers fills one warp."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpcalc.backends.base import PairKernels
from gpcalc.backends.gpu.selfcheck import checked, sample
from gpcalc.backends.plain_pair_sum import PairOperands, plain_pair_sum
from gpcalc.kernels.gpu.compiler import load_kernel
from gpcalc.kernels.gpu.pairs import generate_pair_sum
from gpcalc.kernels.gpu.source import WARP
from gpcalc.kernels.ops.pairs import PairSum

_BATCH = 1 << 19


def pair_kernels() -> PairKernels:
    return PairKernels(lanes=WARP, batch=_BATCH, sum=_checked_sum)


def _checked_sum(spec: PairSum, operands: PairOperands) -> Tensor:
    form = checked("dispersion", spec, _kernel_sum, plain_pair_sum, partial(_trial, spec, operands.sites))
    return form(spec, operands)


def _kernel_sum(spec: PairSum, operands: PairOperands) -> Tensor:
    results = operands.zero_results(spec)
    kernel = load_kernel(generate_pair_sum, "float64", spec)
    kernel(len(results), results=results, **operands._asdict())
    return results


def _trial(spec: PairSum, like: Tensor, form: Callable[[PairSum, PairOperands], Tensor]) -> list[Tensor]:
    """Each term for one made-up group, which meets three of four sites, of two atoms of two kinds."""
    operands = PairOperands(
        runs=torch.tensor([[[0, 2], [3, 4]]], dtype=torch.int32).to(like.device),
        site_atoms=torch.tensor([1, 0, 0, 1]).to(like.device),
        kinds=torch.tensor([1, 0]).to(like.device),
        centres=sample(like, 1, 3, WARP, seed=0).abs() * spec.cutoff / 2,
        sites=sample(like, 4, 3, seed=1).abs() * spec.cutoff / 2,
        owns=sample(like, 1, 2, spec.own_columns, WARP, seed=2).abs() + spec.cutoff / 2,
        others=sample(like, 2, spec.other_columns, seed=3).abs(),
    )
    return list(form(spec, operands).unbind(1))

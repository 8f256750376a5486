"""The picture of a fine-tune: its learning curves, and its results against the labels."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_QUANTITIES = {"energy": ("Energy", "eV/atom"), "forces": ("Force", "eV/Å"), "stress": ("Stress", "eV/Å³")}
_MOST_POINTS = 20_000  # of one set in one panel


def training_figure(
    training_losses: np.ndarray,
    validation: dict[str, np.ndarray],
    best_epoch: int,
    pairs: dict[str, dict[str, np.ndarray]],
) -> Figure:
    """Draw the loss, and for each kind of label its error against the epoch above its parity plot.

    Args:
        training_losses: [epochs], the means over the batches.
        validation: The loss and the error of each kind, [epochs + 1].
        best_epoch: The one that was kept.
        pairs: By the name of a set of frames and the kind of label, [2, numbers]: the labels, and the results.
    """
    kinds = [kind for kind in _QUANTITIES if any(own[kind].size for own in pairs.values())]
    figure = Figure(figsize=(4 * (1 + len(kinds)), 7), layout="constrained")
    grid = figure.add_gridspec(2, 1 + len(kinds))

    axes = figure.add_subplot(grid[:, 0])
    axes.plot(np.arange(len(training_losses)) + 0.5, training_losses, label="Training")
    _draw_curve(axes, validation["loss"], best_epoch, "Loss")
    axes.legend(frameon=False)
    for column, kind in enumerate(kinds, start=1):
        name, unit = _QUANTITIES[kind]
        _draw_curve(figure.add_subplot(grid[0, column]), 1e3 * validation[kind], best_epoch, f"{name} RMSE, m{unit}")
        axes = figure.add_subplot(grid[1, column])
        for label, own in pairs.items():
            axes.plot(*own[kind][:, :: own[kind].shape[1] // _MOST_POINTS + 1], ".", markersize=3, label=label)
        middle = sum(axes.get_xlim()) / 2
        axes.axline((middle, middle), slope=1, color="0.5", linewidth=0.8)
        axes.set(xlabel=f"{name} of the data, {unit}", ylabel=f"{name} of the model, {unit}")
        axes.legend(frameon=False)
    return figure


def _draw_curve(axes: Axes, values: np.ndarray, best_epoch: int, title: str) -> None:
    axes.plot(values, color="C1", marker=".", label="Validation")
    axes.axvline(best_epoch, color="0.5", linestyle=":", label="Kept")
    axes.set(xlabel="Epoch", ylabel=title, yscale="log" if (values > 0).all() else "linear")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]

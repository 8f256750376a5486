"""Keep the seeded checkpoints small enough to commit."""

_SMALL = 256  # values; smaller tensors take little room as they are


def coarsen(model):
    """Round each large weight tensor of a torch module to about eight distinct values, which compress well.

    The values are odd multiples of half a step. So none is zero, and each still needs every digit of its dtype.
    """
    for weights in model.parameters():
        values = weights.data
        if values.numel() > _SMALL and values.any():
            step = values.double().square().mean().sqrt().item()
            values.copy_(((values / step).floor() + 0.5) * step)

"""How a job says that its input cannot be used, without costing the pool its life."""

from gpcalc.errors import GPCalcError


class Refusal(Exception):
    """Every rank gives up the job at this same point, so the ranks are still in step and can take the next request.

    Raise it only where all ranks are sure to raise it. After any other exception, the driver closes the pool.
    """

    def __init__(self, error: GPCalcError | None) -> None:
        """`error` is what the user will see. It is None on a rank that found nothing wrong itself."""
        super().__init__(error)
        self.error = error

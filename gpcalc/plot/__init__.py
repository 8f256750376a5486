"""Pictures of a calculator's domains and timings, and of what a run has recorded.

Each function returns a matplotlib figure. A notebook shows it by itself, and a script can call its `savefig`.

- `ranks`: the domains and the timings of a calculator
- `runs`: the figures of a run
- `log_panels`: their panels that show the log
- `statistics_panels`: their panels that show displacements, distribution functions and the conductivity
- `training`: the learning curve and the parity plots of a fine-tune
- `distillation`: the picture in a student's report
"""

from gpcalc.plot.ranks import domains, timings
from gpcalc.plot.runs import conductivity, overview, thermodynamics

__all__ = ["conductivity", "domains", "overview", "thermodynamics", "timings"]

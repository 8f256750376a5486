"""Run your own torch model on two ranks. Here it is the transformer of the file beside this one, untrained."""

import cloudpickle
import torch
import transformer
from ase.build import bulk

from gpcalc import GPCalculator

# The model is pickled and sent to the ranks. This line sends its code along, in case their hosts lack that file.
cloudpickle.register_pickle_by_value(transformer)

torch.manual_seed(0)  # the weights are random
model = transformer.Transformer()

atoms = bulk("Cu", cubic=True).repeat(4)
atoms.rattle(0.05, seed=0)
atoms.calc = GPCalculator(model, workers=2)

energy = atoms.get_potential_energy()
largest_force = abs(atoms.get_forces()).max()
print(f"{energy:.4f} eV, largest force {largest_force:.4f} eV/Å")

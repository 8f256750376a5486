"""Fine-tuning, as the driver sees it. The ranks' part is the learn job.

- `train`: the public function. Start here.
- `arguments`: checks its arguments
- `labels`: finds a frame's energy, forces and stress among its keys
- `data`: reads the frames, and divides them for training and validation
- `fit`: the epochs, the reference energies, and the choice of the best weights
- `lone_atoms`: gives isolated atoms their energies before the first epoch
- `scores`: the errors on a set of frames
- `checkpoint`: the state of a fit, and its file
- `job`: what it shares with distillation
- `record`: what the trained model's file says about its making
"""

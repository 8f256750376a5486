#!/bin/bash
# A melt and quench on two nodes that carries on over walltime limits: submit it again until it is done.
#SBATCH --nodes=2 --ntasks-per-node=8 --cpus-per-task=8 --time=24:00:00
#SBATCH --signal=TERM@120
# The signal comes two minutes before the limit, so that the run can stop cleanly.
# For GPUs, add --gpus-per-node=4 and make --ntasks-per-node=4.

# The tasks accept connections only from those who know this secret.
export GPCALC_SECRET=$(openssl rand -hex 16)

# Each task runs one rank. The temperature goes from 300 K up to 3,000 K, stays there, and comes down again.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" gpcalc md start.extxyz -o quench --resume --launcher attach \
    --ensemble npt --temperature 300 3000 3000 300 --steps 300000

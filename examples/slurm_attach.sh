#!/bin/bash
# A melt and quench on two nodes that outlasts the time limit: it saves, queues itself again, and goes on.
# Arguments go to `gpcalc md`, as in `sbatch slurm_attach.sh --steps 1000`.
#SBATCH --nodes=2 --ntasks-per-node=8 --cpus-per-task=8 --time=24:00:00
#SBATCH --signal=TERM@120 --requeue --open-mode=append
# The signal comes two to three minutes before the limit, so that the run can stop cleanly.
# For GPUs, add --gpus-per-node=4 and make --ntasks-per-node=4.

# The tasks accept connections only from those who know this secret. Without it, they pass one through a private file.
export GPCALC_SECRET=$(openssl rand -hex 16)

# Each task runs one rank. If one of them dies, srun must leave the first the time to save.
# The temperature goes from 300 K up to 3,000 K, stays there, and comes down again.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    gpcalc md start.extxyz -o quench --resume --launcher attach \
    --ensemble npt --temperature 300 3000 3000 300 --steps 300000 "$@"
status=$?

# 143 means that SIGTERM has stopped the run. The count ends a job whose time limit is too short to get anywhere.
if [ $status = 143 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

#!/bin/bash
# Start Ray on every node, and run on_ray.py on the first.
#SBATCH --nodes=3 --ntasks-per-node=1 --cpus-per-task=64 --time=01:00:00
set -e

# The job fails if its nodes have not all joined after so many seconds.
export JOIN_SECONDS=${JOIN_SECONDS:-300}

# Without a token, anyone who can reach the nodes could run code on the cluster.
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

# Ray runs in the background, and ends with this script.
trap 'kill $(jobs -p) || true; wait' EXIT

# This node is the cluster's head.
ray start --head --port=6379 --num-cpus="$SLURM_CPUS_PER_TASK" --include-dashboard=false --disable-usage-stats --block &
export RAY_ADDRESS=$(hostname):6379

# The other nodes join it.
others=$((SLURM_NNODES - 1))
if [ $others -gt 0 ]; then
    srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --address="$RAY_ADDRESS" --num-cpus="$SLURM_CPUS_PER_TASK" --block &
fi

# Wait until all have joined, since the calculator takes only the nodes that it finds.
# The outer limit is for a head that never answers.
timeout --verbose $((JOIN_SECONDS + 120)) python - <<'END'
import os
import sys
import time

import ray

wanted = int(os.environ["SLURM_NNODES"])
seconds = float(os.environ["JOIN_SECONDS"])
ray.init()
deadline = time.monotonic() + seconds
while len(joined := [node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]]) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"Of {os.environ['SLURM_JOB_NODELIST']}, only {', '.join(joined)} joined Ray within {seconds:g} s")
    time.sleep(1)
END

python on_ray.py

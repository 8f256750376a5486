#!/bin/bash
# Start Ray on every node, and run on_ray.py on the first.
#SBATCH --nodes=3 --ntasks-per-node=1 --cpus-per-task=64 --time=01:00:00

# Without a token, anyone who can reach the nodes could run code on the cluster.
export RAY_AUTH_MODE=token
export RAY_AUTH_TOKEN=$(openssl rand -hex 32)

# This node is the cluster's head.
head=$(hostname)
ray start --head --port=6379 --num-cpus="$SLURM_CPUS_PER_TASK" --include-dashboard=false --disable-usage-stats
export RAY_ADDRESS=$head:6379

# The other nodes join it, in the background.
others=$((SLURM_NNODES - 1))
srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ray start --address="$RAY_ADDRESS" --num-cpus="$SLURM_CPUS_PER_TASK" --block &

# Wait until all have joined, since the calculator takes only the nodes that it finds.
python -c "
import time
import ray

ray.init()
while sum(node['Alive'] for node in ray.nodes()) < $SLURM_NNODES:
    time.sleep(1)
"

python on_ray.py

#!/bin/bash
# Trains on four nodes of eight GPUs, and requeues itself until the run is finished.
# An example to adapt: it has not been run on a Slurm cluster.
#
#   sbatch docs/training/slurm.sbatch CONFIG [key=value ...]
#
#SBATCH --job-name=metaloom
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, tell this script.
#SBATCH --signal=B:USR1@600

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# If a node's name resolves to a loopback address there, name the interface that reaches the other nodes.
# export GLOO_SOCKET_IFNAME=eth0

# torchrun passes SIGTERM on to its ranks, and kills them if they have not saved within this many seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

srun --kill-on-bad-exit=0 .venv/bin/torchrun \
    --nnodes="$SLURM_NNODES" --nproc-per-node=gpu --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m metaloom train "$@" &
training=$!

stop_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # Reaches the job's steps, not this script.
    wait "$training"
    scontrol requeue "$SLURM_JOB_ID"
}
trap stop_and_requeue USR1

wait "$training"

#!/bin/sh
# Trains on the nodes of a batch job. The arguments are those of `pipeshard train`:
#
#   sbatch --nodes=4 --cpus-per-task=16 train.sbatch gpt:layers=12,hidden=768 --data book.txt --steps 9000
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=16 train.sbatch gpt --data book.txt --device cuda
#
# Two minutes before the time limit the job saves and ends. Submit it again to go on.
# $PIPESHARD names the program, and $CHECKPOINT the folder of checkpoints.
#
#SBATCH --job-name=pipeshard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-kill
#SBATCH --open-mode=append
set -eu

devices=${SLURM_GPUS_ON_NODE:-$SLURM_CPUS_PER_TASK}

# With exec, Slurm's signal reaches the launcher, and not this shell.
exec "${PIPESHARD:-pipeshard}" train "$@" --slurm --mesh "${SLURM_JOB_NUM_NODES}x$devices" \
  --checkpoint "${CHECKPOINT:-checkpoints}" --checkpoint-every 500 --resume --max-restarts 3

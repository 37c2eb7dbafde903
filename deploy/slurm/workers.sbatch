#!/bin/bash
# A job array of preemptible workers. Each announces itself in a folder, which a program follows with
# fh.connect(FOLDER, min_tasks=1), so they may start, stop and start again at any time:
#
#     sbatch --array=0-15 --cpus-per-task=4 deploy/slurm/workers.sbatch ~/cluster --memory-limit 8GiB
#
# What follows the folder goes to farhand worker. Submit it with farhand's environment active.
#SBATCH --job-name=farhand-workers
#SBATCH --array=0-3
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The time limit is announced as preemption is, two minutes ahead.
#SBATCH --signal=TERM@120
set -euo pipefail

if [ $# = 0 ]; then
    echo "workers.sbatch: no folder was given. Add one that all nodes share, as in: sbatch workers.sbatch ~/cluster" >&2
    exit 2
fi

# A cancel signals this shell too. It stays for as long as the worker drains, so that the job does.
trap : TERM

# The worker is a step because the warnings of preemption and of the time limit go to steps alone.
# Some versions of srun do not inherit --cpus-per-task.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} --kill-on-bad-exit=0 --wait=0 \
    farhand worker --threads "${SLURM_CPUS_PER_TASK:-1}" --drain 3600 --join "$@"

# A job that ends within its grace time counts as complete, and Slurm would not requeue it.
job=$(scontrol show job "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID")
if [[ $job == *JobState=RUNNING* && $job == *Requeue=1* && $job == *" PreemptTime="[!N]* ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi

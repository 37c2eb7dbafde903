#!/bin/bash
# Runs one worker per Slurm task, and your program beside them, which reaches them with a bare fh.connect():
#
#     sbatch --nodes=2 --ntasks=8 deploy/slurm/farhand.sbatch python train.py
#
# Submit it with farhand's environment active, from a folder that every node shares.
#SBATCH --job-name=farhand
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
set -euo pipefail

if [ $# = 0 ]; then
    echo "farhand.sbatch: no program was given. Add one, as in: sbatch farhand.sbatch python train.py" >&2
    exit 2
fi

# Each job has its own credentials, so other users and jobs cannot reach its workers.
secrets=$(mktemp -d "$PWD/.farhand-$SLURM_JOB_ID-XXXXXX")
finish() {
    rm -r "$secrets"
    [ -n "${workers:-}" ] || return 0
    # This reaches the job's steps and not this shell. A signal to srun would give the workers no time to stop.
    scancel --signal=TERM "$SLURM_JOB_ID" || true
    for _ in {1..100}; do
        kill -0 "$workers" 2>/dev/null || return 0
        sleep 0.1
    done
}
trap finish EXIT
export FARHAND_CREDENTIALS=$secrets/cluster.pem
farhand keygen "$FARHAND_CREDENTIALS" >/dev/null

# It would win over the allocation.
unset TF_CONFIG

# Some versions of srun do not inherit --cpus-per-task. The other two options keep the step alive when one worker
# dies, whatever the site's defaults, which leaves that decision to the program.
cpus=${SLURM_CPUS_PER_TASK:-1}
# shellcheck disable=SC2086  # The options are meant to split into words.
srun --cpus-per-task="$cpus" --kill-on-bad-exit=0 --wait=0 \
    farhand worker --threads "$cpus" ${FARHAND_WORKER_OPTIONS:-} &
workers=$!

"$@"

#!/usr/bin/env bash
# Runs a pguide command on Slurm, with a process for each GPU. Near its time limit, a command that
# can resume saves and is then requeued, at most $MOST_RESTARTS times (default: 30).
#
#   sbatch --nodes=2 launch/slurm.sh train --config=imagenet_dit --workdir=/shared/runs/dit
#
# Flags to sbatch override the lines below. $PGUIDE names the program (default: .venv/bin/pguide).
#
#SBATCH --job-name=pguide
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

pguide=${PGUIDE:-.venv/bin/pguide}
if ! command -v "$pguide" >/dev/null; then
  echo "$pguide was not found. Install with pip install '.[cuda]' or '.[cuda12]', and set PGUIDE to its path." >&2
  exit 1
fi

# With cuda first, pguide fails on a node where it gets no GPU.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}

needs_requeue=false was_interrupted=false

requeue_if_needed() {
  if $needs_requeue; then
    needs_requeue=false
    scontrol requeue "$SLURM_JOB_ID" || echo "Requeueing failed. Submit the job again to resume." >&2
  fi
}

# A requeue kills the tasks after KillWait, 30 seconds by default, so they save before it.
stop_tasks() {
  was_interrupted=true
  if ((${SLURM_RESTART_COUNT:-0} < ${MOST_RESTARTS:-30})); then
    needs_requeue=true
  else
    echo "MOST_RESTARTS is reached. Submit the job again to resume." >&2
  fi
  # This signals the tasks and not this script. On SIGTERM, srun would kill them.
  scancel --signal=TERM "$SLURM_JOB_ID" || requeue_if_needed
}

trap '' USR1
case ${1:-} in
train | --* | distill | classifier | encode | sweep | tune) # These resume.
  trap stop_tasks USR1
  ;;
esac
# Slurm sends SIGTERM at preemption and at the time limit, after which the job cannot requeue.
trap 'was_interrupted=true; requeue_if_needed' TERM

# In the background, since bash runs no trap while a command is in the foreground.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$pguide" "$@" --distributed &
srun_pid=$!
# A trapped signal ends `wait` before srun exits, and Slurm ends the job when this script exits.
while true; do
  was_interrupted=false exit_status=0
  wait "$srun_pid" || exit_status=$?
  $was_interrupted || break
done
if ((exit_status)); then requeue_if_needed; fi
exit "$exit_status"

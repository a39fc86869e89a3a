#!/usr/bin/env bash
# From the checkout: sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 launch/slurm.sbatch --config=FILE [FLAG...]
# One task a GPU. Five minutes before the time limit the run saves, and the job goes back in the queue to resume.
#SBATCH --job-name=jaxdiff
#SBATCH --time=24:00:00
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append

# From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

status=0
srun "${PYTHON:-.venv/bin/python}" -m jaxdiff.main --coordinator=auto "$@" || status=$?

# 130 means saved and stopped, and 143 stopped outside training. scancel ends this script too, so it never gets here.
if ((status == 130 || status == 143)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

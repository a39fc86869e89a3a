#!/usr/bin/env bash
# Quality against sampling steps, into WORKDIR/steps-N: [STEPS="8 32"] sweep_steps.sh WORKDIR [FLAG...]
source "$(dirname "$0")/common.sh"

model=${1:?Name the workdir of a run.}
for steps in ${STEPS:-2 8 32 128 512}; do
  jaxdiff --mode=eval --model="$model" --steps="$steps" --output="$model/steps-$steps" "${@:2}"
done
jaxdiff --mode=compare --runs "$model" --output="$model/comparison.html"

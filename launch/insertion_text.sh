#!/usr/bin/env bash
# Patel et al., the language-model table. As in their code, ILM and DILM-S take the likeliest gap.
source "$(dirname "$0")/common.sh"

for run in lm1b:ilm lm1b:dilm_s lm1b:dilm_m owt:mdm owt:ilm owt:dilm_s owt:dilm_m; do
  name=${run%:*} method=${run#*:}
  flags=(--config="configs/$name.py:$method$SIZE" --workdir="$RUNS/$name-$method")
  case $method in ilm | dilm_s) flags+=(--config.sample.greedy_gap=true) ;; esac
  jaxdiff "${flags[@]}" "$@"
done

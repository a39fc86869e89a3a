#!/usr/bin/env bash
# Patel et al., the star-graph table. LEVELS picks some of easy, medium and hard.
source "$(dirname "$0")/common.sh"

for level in ${LEVELS:-easy medium hard}; do
  for method in arm mdm ilm dilm_s dilm_m; do
    jaxdiff --config="configs/star_$level.py:$method$SIZE" --workdir="$RUNS/star_$level-$method" "$@"
  done
done

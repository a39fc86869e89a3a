#!/usr/bin/env bash
# Asada and Miwa, Table 3: each loss in full, without the two-step loss, and without the schedule of p_k.
source "$(dirname "$0")/common.sh"

for name in msnews msqg; do
  for objective in ctc cross_entropy; do
    flags=(--config.method.objective="$objective" "$@")
    glge "$name" two_step "$name-$objective" "${flags[@]}"
    glge "$name" two_step "$name-$objective-one-step" --config.method.own_prediction=never "${flags[@]}"
    glge "$name" two_step "$name-$objective-no-schedule" --config.method.own_prediction=always "${flags[@]}"
  done
done

#!/usr/bin/env bash
# Asada and Miwa, Tables 1 and 2: their model and the BART baseline on the four test sets.
source "$(dirname "$0")/common.sh"

for name in xsum msnews squad msqg; do
  glge "$name" two_step "$name-ctc" --config.method.objective=ctc "$@"
  glge "$name" arm "$name-arm" --config.sample.beams=4 "$@"
done

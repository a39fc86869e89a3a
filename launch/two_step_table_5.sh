#!/usr/bin/env bash
# Asada and Miwa, Table 5: MSQG scores against sampling steps.
source "$(dirname "$0")/common.sh"

glge msqg two_step msqg-ctc --config.method.objective=ctc "$@"
STEPS="2 20 100 200 300 400 1000" "$(dirname "$0")/sweep_steps.sh" "$RUNS/msqg-ctc"

#!/usr/bin/env bash
# Every device of this machine, in one process: [FSDP=0] one_machine.sh --config=FILE [FLAG...]
# FSDP is mesh.fsdp, the number of devices that share one copy of the weights.
source "$(dirname "$0")/common.sh"

exec "$PYTHON" -m jaxdiff.main ${FSDP:+"--config.mesh.fsdp=$FSDP"} "$@"

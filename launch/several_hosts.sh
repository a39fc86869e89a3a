#!/usr/bin/env bash
# One process on each host, over ssh: HOSTS="10.0.0.1 10.0.0.2" several_hosts.sh --config=FILE [FLAG...]
# The hosts must share this folder and the workdir. The first listens on PORT, at the address that HOSTS gives for it.
source "$(dirname "$0")/common.sh"

read -ra hosts <<<"${HOSTS:?Name the hosts in HOSTS.}"
read -ra ssh <<<"${SSH:-ssh -n}"
first="--coordinator=${hosts[0]}:${PORT:-29500}"

processes=()
for index in "${!hosts[@]}"; do
  words=("$PYTHON" -m jaxdiff.main "$first" "--process_id=$index" "--num_processes=${#hosts[@]}" "$@")
  "${ssh[@]}" "${hosts[$index]}" "cd $(printf %q "$PWD") && exec $(printf '%q ' "${words[@]}")" &
  processes+=($!)
done

# One process that is told to stop tells the others, and all of them save. The pattern spares ssh's own line.
trap '"${ssh[@]}" "${hosts[0]}" "exec pkill -TERM -f -- $(printf %q "^[^&]* -m jaxdiff.main $first --process_id=0 ")" || true' INT TERM

status=0
for process in "${processes[@]}"; do
  while kill -0 "$process" 2>/dev/null; do wait "$process" || true; done  # A trap ends a wait early.
  wait "$process" || status=$?
done
exit "$status"

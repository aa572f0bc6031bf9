#!/usr/bin/env bash
@{directives}
# Starts Ray on the allocated nodes, and trains one Burnish run on it.
# A quoted value or `slurm.setup` can set off these warnings.
# shellcheck disable=SC1003,SC1090,SC1091,SC2016,SC2054,SC2317
@{setup}
set -euo pipefail

export @{environment}
inside=(@{container} @{gpus})
resources=(@{resources})
download=(@{download})
private=@{private}/$SLURM_JOB_ID

mkdir -p "$private"
chmod 700 "$private"
printf '%s' @{config} > "$private/config.yaml"
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > "$private/token"
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$private/token
unset RAY_AUTH_TOKEN
trap 'rm -rf "$private"' EXIT

address_of() {
    getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }' || { echo "$1 has no address." >&2; exit 1; }
}

step() { # Usage: step NAME NODE COMMAND...
    srun --overlap --job-name="$1" --nodes=1 --ntasks=1 --nodelist="$2" "${inside[@]}" "${@:3}"
}

# USR1 warns of the time limit or of preemption. TERM is a request to stop.
asked=""
stop() {
    asked=${asked:-$1}
    # A signal to srun would kill the run at once. Signaling the step lets it save first.
    local number
    number=$(squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%i %j' | awk '$2 == "train" { print $1 }')
    if [ -n "$number" ]; then scancel --signal=TERM "$number" || true; else finish 143; fi
}
finish() {
    if [ "$asked" = requeue ] && [ "$1" != 0 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 100 ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
    if [ "$asked" = stop ]; then exit 0; fi
    exit "$1"
}
trap 'stop requeue' USR1
trap 'stop stop' TERM

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(address_of "${nodes[0]}")
if [ ${#nodes[@]} = 1 ]; then # Ray stays on the loopback only if it expects no other node.
    export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
    head=127.0.0.1
elif [[ $head == 127.* ]]; then # /etc/hosts often maps a node's own name to the loopback.
    head=$(hostname -I | awk '{ print $1 }')
fi
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS=$head:$port

step prepare "${nodes[0]}" true # Otherwise two steps would race to create the container.
if [ ${#download[@]} != 0 ]; then
    step download "${nodes[0]}" "${download[@]}" &
    wait $!
fi

step ray "${nodes[0]}" ray start --block --head --node-ip-address="$head" --port="$port" \
    --dashboard-host=127.0.0.1 --temp-dir="/tmp/ray-$SLURM_JOB_ID" "${resources[@]}" &
ray=$!
until step ready "${nodes[0]}" ray health-check --address="$RAY_ADDRESS" > /dev/null 2>&1; do
    kill -0 $ray 2> /dev/null || { echo "Ray's head did not start." >&2; exit 1; }
    sleep 2
done
for node in "${nodes[@]:1}"; do
    step ray "$node" ray start --block --address="$RAY_ADDRESS" \
        --node-ip-address="$(address_of "$node")" "${resources[@]}" &
done

step train "${nodes[0]}" burnish train @{arguments} &
run=$!
while kill -0 $run 2> /dev/null; do wait $run || true; done # A signal interrupts `wait`.
status=0
wait $run || status=$?
finish $status

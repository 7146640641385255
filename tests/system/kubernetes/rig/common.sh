# shellcheck shell=bash disable=SC2034
# Names and helpers that every part of the rig uses.

CHECKOUT=$(realpath "$RIG/../../../..")
STATE=$(realpath -m "${RAYGATE_KUBE_DIR:-/var/tmp/raygate-kube}")
TOOLS=$STATE/tools     # conda-forge programs
CLIENTS=$STATE/clients # those of them that tests call
BUILT=$STATE/built     # Go programs and their manifests
LAYERS=$STATE/layers   # image layers
IMAGES=$STATE/images   # image archives, imported by every up
NODE=$STATE/node       # everything about one cluster, wiped by every up
PKI=$NODE/pki

# A node's address is on its bridge, and is its pods' gateway. Their addresses are the rest of that /24.
NODE_NAME=kubenode
NODE_IP=10.244.0.1 # also the API server and DNS
GPU_NODE_NAME=gpunode
GPU_NODE_IP=10.244.1.1
GPU_NODE=$NODE/$GPU_NODE_NAME
POD_CIDR=10.244.0.0/16
DNS_DOMAIN=rig.test # not the usual one, so that nothing can count on that
SERVICE_CIDR=10.96.0.0/16
API_SERVICE_IP=10.96.0.1

PAUSE_IMAGE=localhost/pause:local
RAY_IMAGE=localhost/ray:local
GATEWAY_IMAGE=localhost/raygate:local

say() { echo "rig: $*" >&2; }
die() { say "$*"; exit 1; }

digest() { openssl dgst -sha256 -r | cut -d' ' -f1; }

# refresh TARGET INPUTS CMD...: run CMD unless it last made TARGET from the same INPUTS.
refresh() {
  local target=$1 inputs began=$SECONDS
  inputs=$(digest <<<"$2 ${*:3}")
  if [[ -e $target && -f $target.inputs && $(<"$target.inputs") == "$inputs" ]]; then return; fi
  say "making ${target#"$STATE"/}"
  rm -rf "$target" "$target.inputs"
  mkdir -p "$(dirname "$target")"
  "${@:3}"
  echo "$inputs" >"$target.inputs"
  say "made ${target#"$STATE"/} in $((SECONDS - began))s"
}

# await SECONDS WHAT CMD...: retry CMD quietly until it succeeds.
await() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" >/dev/null 2>&1; do
    [[ -z ${STARTING:-} ]] || ! node_is_down || die "the node stopped; see $NODE/log"
    ((SECONDS < deadline)) || die "timed out waiting for $what; see $NODE/log"
    sleep 0.3
  done
}

# node_pid [FOLDER]: print the pid of a node's init, or fail if it is down. The start
# time is compared too, so that a recycled pid is never taken for the node.
node_pid() {
  local pid started file=${1:-$NODE}/init.pid
  [[ -s $file ]] && read -r pid started <"$file" &&
    [[ $(cut -d' ' -f22 "/proc/$pid/stat" 2>/dev/null) == "$started" ]] &&
    echo "$pid"
}
node_is_down() { ! node_pid "$@" >/dev/null; }
in_node() { nsenter --target "$(node_pid)" --net --mount --pid "$@"; }
node_kubectl() {
  in_node env -i "$TOOLS/bin/kubectl" --kubeconfig "$NODE/admin.conf" \
    --cache-dir "$NODE/kubectl-cache" --request-timeout 60s "$@"
}

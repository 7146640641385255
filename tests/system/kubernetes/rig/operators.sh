# shellcheck shell=bash
# Runs KubeRay's operator, Kueue and cert-manager as processes of the node, which ends them when it stops.

# start_operator NAME SETUP ARGS...: SETUP is shell code that fills the operator's private /etc.
# If it exits the node stops, as for any daemon.
start_operator() {
  in_node env -i PATH=/usr/bin USER=root HOME="$NODE" KUBECONFIG="$NODE/admin.conf" NODE="$NODE" \
    CLUSTER_DOMAIN="$DNS_DOMAIN" \
    setsid --fork unshare --mount sh -ec "trap 'kill 1' EXIT; mount -t tmpfs tmpfs /etc; $2; \"\$@\"" \
    sh "$BUILT/$1" "${@:3}" </dev/null >"$NODE/log/$1.log" 2>&1
}

# Kueue's own registrations, for its kinds and RayCluster, pointed at the process.
kueue_webhooks() {
  node_kubectl create --dry-run=client -o json \
    -f "$BUILT/kueue-config/components/webhook/manifests.yaml" |
    jq --rawfile ca "$PKI/ca.crt" '.metadata.name = "kueue" | .webhooks |= map(
      select(.rules[0] | .apiGroups == ["kueue.x-k8s.io"] or .resources == ["rayclusters"])
      | .clientConfig |= {url: ("https://127.0.0.1:9443" + .service.path), caBundle: ($ca | @base64)})'
}

kueue_suspends_clusters() {
  [[ $(node_kubectl create --dry-run=server -o 'jsonpath={.spec.suspend}' -f - <<END
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: probe, labels: {kueue.x-k8s.io/queue-name: probe}}
spec:
  headGroupSpec:
    rayStartParams: {}
    template: {spec: {containers: [{name: ray, image: "$RAY_IMAGE"}]}}
END
  ) == true ]]
}

# The health endpoints answer before the controllers have started; the log says when they have.
reconciles_clusters() { grep -qi 'raycluster".*Starting workers' "$NODE/log/$1.log"; }

# shellcheck disable=SC2016 # the operators' shells expand $NODE
start_operators() {
  # Server-side, as the RayCluster definition is too big for a client-side apply.
  node_kubectl apply --server-side -f "$BUILT/kuberay-config/crd/bases" \
    -f "$BUILT/kueue-config/components/crd/bases" -f "$BUILT/cert-manager-crds" >/dev/null
  node_kubectl wait --for condition=Established --timeout 120s crd --all >/dev/null

  start_operator ray-operator 'cp "$NODE/resolv.conf" /etc' \
    --enable-leader-election=false --metrics-addr=0 --health-probe-bind-address=0
  # Kueue reads its metrics certificate from this path, whatever its configuration says.
  start_operator kueue 'mkdir -p /etc/kueue/metrics/certs
    cp "$NODE/pki/server.crt" /etc/kueue/metrics/certs/tls.crt
    cp "$NODE/pki/server.key" /etc/kueue/metrics/certs/tls.key' \
    --config "$RIG/kueue.yaml"
  start_operator certificates true
  kueue_webhooks | node_kubectl create -f - >/dev/null

  await 180 "KubeRay's operator" reconciles_clusters ray-operator
  await 180 Kueue reconciles_clusters kueue
  await 180 "Kueue's webhooks" kueue_suspends_clusters
}

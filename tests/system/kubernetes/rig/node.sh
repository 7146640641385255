# shellcheck shell=bash
# Starts and stops the cluster: the first node, and the GPU node inside it.

# Print the mount point and the controllers of every cgroup v1 hierarchy.
hierarchies() {
  findmnt -rn -t cgroup -o TARGET,FS-OPTIONS |
    sed -E 's/ r[ow],/ /; s/(xattr|noprefix|clone_children|release_agent=[^,]*),//g'
}

node_is_schedulable() {
  [[ $(node_kubectl get node "$NODE_NAME" \
    -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

import_image() { in_node ctr --namespace k8s.io images import "$1" >/dev/null; }

gpu_node() { in_node env -i PATH="$TOOLS/bin:/usr/sbin:/usr/bin" RAYGATE_KUBE_DIR="$STATE" "$RIG/gpu-node" "$@"; }

# Stands in for a provisioner: a default storage class, with a volume for each of a few claims.
add_storage() {
  local name
  node_kubectl create -f - >/dev/null <<END
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: local, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
END
  for name in volume-{1..8}; do
    mkdir "$NODE/lib/$name"
    cat <<END
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: $name}
spec:
  storageClassName: local
  capacity: {storage: 20Gi}
  accessModes: [ReadWriteOnce]
  local: {path: /var/lib/$name}
  nodeAffinity:
    required: {nodeSelectorTerms: [matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [$NODE_NAME]}]]}
END
  done | node_kubectl create -f - >/dev/null
}

start_node() {
  [[ $(hierarchies) == *memory* ]] ||
    die "the node needs cgroup v1; set RAYGATE_TEST_KUBECONFIG to a disposable cluster instead"
  stop_node # in case the last node was killed
  rm -rf "$NODE"
  mkdir -m 700 "$NODE"
  mkdir "$NODE"/{pki,log}
  hierarchies >"$NODE/hierarchies"
  write_credentials
  write_config

  env -i PATH="$TOOLS/bin:/usr/sbin:/usr/bin" HOME="$NODE" RAYGATE_KUBE_DIR="$STATE" \
    setsid --fork "$RIG/node-init" first </dev/null >"$NODE/log/init.log" 2>&1
  await 60 "the node's namespaces" test -s "$NODE/log/containerd.log"
  STARTING=1 # from here, await gives up as soon as the node dies
  await 60 containerd in_node ctr version
  local archive
  for archive in "$IMAGES"/*.tar; do import_image "$archive"; done
  await 300 "the node" node_is_schedulable
  gpu_node add
  await 120 "the default service account" node_kubectl get serviceaccount default
  await 120 "cluster DNS" in_node busybox nslookup "kubernetes.default.svc.$DNS_DOMAIN" "$NODE_IP"
  await 120 "service routing" node_kubectl --server "https://$API_SERVICE_IP" get --raw /readyz
  add_storage
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -exec rmdir {} +; }

stop_node() {
  # shellcheck disable=SC2034 # await reads STARTING
  local pid cgroup STARTING=
  if pid=$(node_pid); then
    kill -KILL "$pid"
    await 60 "the node to stop" node_is_down
  fi
  [[ -f $NODE/cgroups ]] || return 0
  while read -r cgroup; do
    await 30 "$cgroup to empty" remove_cgroup "$cgroup"
  done <"$NODE/cgroups"
  rm -rf "$NODE/cgroups" "${NODE:?}/lib" "${GPU_NODE:?}/lib"
}

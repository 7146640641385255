# shellcheck shell=bash
# Writes a new node's certificates and the configuration of its daemons.

# make_cert NAME SUBJECT [OPENSSL_ARGS...]
make_cert() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt" -subj "$2" "${@:3}" 2>>"$NODE/log/openssl.log"
}

write_credentials() {
  local signed=(-CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext "basicConstraints=critical,CA:FALSE")
  local names=IP:127.0.0.1,IP:$NODE_IP,IP:$GPU_NODE_IP,IP:$API_SERVICE_IP,DNS:localhost,DNS:kubernetes.default.svc user
  make_cert ca /CN=kubenode-ca -addext keyUsage=critical,keyCertSign
  make_cert accounts /CN=service-accounts
  # One serving certificate for all; a webhook on 127.0.0.1 can use it too.
  make_cert server /CN=kubenode "${signed[@]}" -addext "subjectAltName=$names"
  make_cert admin /O=system:masters/CN=admin "${signed[@]}"
  for user in "$NODE_NAME" "$GPU_NODE_NAME"; do
    make_cert "$user" "/O=system:nodes/CN=system:node:$user" "${signed[@]}"
  done
  for user in admin "$NODE_NAME" "$GPU_NODE_NAME"; do
    cat >"$NODE/$user.conf" <<END
apiVersion: v1
kind: Config
current-context: kubenode
contexts: [{name: kubenode, context: {cluster: kubenode, user: $user}}]
clusters: [{name: kubenode, cluster: {server: "https://$NODE_IP:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: $user, user: {client-certificate: "$PKI/$user.crt", client-key: "$PKI/$user.key"}}]
END
  done
}

# write_node_config FOLDER ADDRESS
write_node_config() {
  mkdir -p "$1"/{cni,lib,log}
  cat >"$1/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE_IMAGE"
  restrict_oom_score_adj = true # never lower it: that takes CAP_SYS_RESOURCE
  disable_apparmor = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$1/cni" }
END
  # Pods get a default route, as Ray expects, but it ends in the cluster.
  cat >"$1/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "pods0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "${2%.1}.0/24", "gateway": "$2"}]]}}]}
END
}

write_config() {
  write_node_config "$NODE" "$NODE_IP"
  write_node_config "$GPU_NODE" "$GPU_NODE_IP"
  cat >"$NODE/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
oomScoreAdj: 0
failSwapOn: false
cgroupDriver: cgroupfs
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
tlsCertFile: "$PKI/server.crt"
tlsPrivateKeyFile: "$PKI/server.key"
clusterDomain: $DNS_DOMAIN
clusterDNS: [$NODE_IP]
resolvConf: ""
makeIPTablesUtilChains: false
volumePluginDir: /var/lib/kubelet/volume-plugins
# A full disk must neither evict pods nor collect images that can't be pulled again.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
# So that a crash loop shows in seconds.
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}
END
  cat >"$NODE/kube-proxy.yaml" <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$NODE/admin.conf"}
mode: nftables
nodePortAddresses: [$POD_CIDR]
clusterCIDR: $POD_CIDR
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s} # 0: leave as is
END
  cat >"$NODE/Corefile" <<END
.:53 {
  bind $NODE_IP
  errors
  kubernetes $DNS_DOMAIN in-addr.arpa {
    kubeconfig $NODE/admin.conf kubenode
    pods insecure
  }
}
END
  echo "nameserver $NODE_IP" >"$NODE/resolv.conf"
}

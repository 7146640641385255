# shellcheck shell=bash
# Installs the programs that make up the cluster, and builds those that come as Go modules.

DEBIAN_PACKAGES=(busybox-static containerd containernetworking-plugins iproute2 jq nftables openssl runc wget)
CONDA_PACKAGES=(kubernetes-{server,node,client}'=1.34.3' 'kubernetes-helm=4' 'etcd=3.4' 'coredns=1.8' uv)

KUBERAY=github.com/ray-project/kuberay/ray-operator
KUEUE=sigs.k8s.io/kueue
# Two modules, because Kueue needs a later KubeRay than the one under test.
KUBERAY_MODULE=$CHECKOUT/tests/goclient
KUEUE_MODULE=$RIG/kueue

install_programs() {
  local tool
  for tool in python3 go micromamba; do
    command -v "$tool" >/dev/null || die "install $tool first"
  done
  if (($(dpkg-query -Wf '${db:Status-Status}\n' "${DEBIAN_PACKAGES[@]}" 2>/dev/null |
    grep -cx installed) < ${#DEBIAN_PACKAGES[@]})); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-upgrade --no-install-recommends \
      "${DEBIAN_PACKAGES[@]}" >/dev/null
  fi
  refresh "$TOOLS" "" \
    micromamba create -q -y -p "$TOOLS" --override-channels -c conda-forge "${CONDA_PACKAGES[@]}"
  mkdir -p "$CLIENTS"
  ln -sf "$TOOLS"/bin/{kubectl,helm} "$CLIENTS"
}

# build_go NAME MODULE_DIR PACKAGE. Unoptimised, as these take longer to compile than they run.
build_go() {
  refresh "$BUILT/$1" "$(find "$2" -type f -exec cat {} +)" \
    env CGO_ENABLED=0 GOGC=400 go -C "$2" build -trimpath -buildvcs=false \
    -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o "$BUILT/$1" "$3"
}

# copy_manifests NAME MODULE_DIR MODULE: keep the config folder that MODULE ships.
copy_manifests() {
  local source
  source=$(go -C "$2" mod download -json "$3" | jq -er .Dir)
  cp -r --no-preserve=mode "$source/config" "$BUILT/$1"
}

build_go_programs() {
  build_go ray-operator "$KUBERAY_MODULE" "$KUBERAY"
  build_go goclient "$KUBERAY_MODULE" .
  build_go kueue "$KUEUE_MODULE" "$KUEUE/cmd/kueue"
  refresh "$BUILT/kuberay-config" "$(<"$KUBERAY_MODULE/go.mod")" \
    copy_manifests kuberay-config "$KUBERAY_MODULE" "$KUBERAY"
  refresh "$BUILT/kueue-config" "$(<"$KUEUE_MODULE/go.mod")" \
    copy_manifests kueue-config "$KUEUE_MODULE" "$KUEUE"
}

# shellcheck shell=bash
# Puts the pause and Ray images together from this machine's files, and builds the gateway's from the Dockerfile.

LOCK=$CHECKOUT/requirements.lock

uv() { "$TOOLS/bin/uv" --quiet "$@"; }

# layer NAME INPUTS FILL...: unless it is fresh, pack what FILL puts in $rootfs as a layer.
layer() { refresh "$LAYERS/$1.tar" "$2 $(<"$RIG/images.sh")" pack_layer "$1" "${@:3}"; }

pack_layer() {
  local rootfs=$LAYERS/$1
  rm -rf "$rootfs"
  mkdir -p "$rootfs"/{etc,usr/{bin,lib,lib64}}
  "${@:2}"
  chmod -R a+rX "$rootfs"
  tar -C "$rootfs" --numeric-owner -cf "$rootfs.tar" .
  digest <"$rootfs.tar" >"$rootfs.digest"
  rm -rf "$rootfs"
}

# image NAME CONFIG_JSON LAYER...: unless it is fresh, stack the layers as an image archive.
image() {
  local archive=$IMAGES/${1//[\/:]/_}.tar
  refresh "$archive" "$(digests_of "${@:3}")" pack_image "$archive" "$@"
}

digests_of() { (cd "$LAYERS" && cat "${@/%/.digest}"); }

pack_image() {
  local archive=$1 name=$2 config=$3
  shift 3
  digests_of "$@" | jq -Rn --arg arch "$(dpkg --print-architecture)" --argjson config "$config" \
    '{os: "linux", architecture: $arch, $config,
      rootfs: {type: "layers", diff_ids: ["sha256:" + inputs]}}' >"$LAYERS/config.json"
  jq -n --arg name "$name" '[{Config: "config.json", RepoTags: [$name], Layers: $ARGS.positional}]' \
    --args "${@/%/.tar}" >"$LAYERS/manifest.json"
  tar -C "$LAYERS" -cf "$archive" manifest.json config.json "${@/%/.tar}"
  [[ $archive != "$STATE"/images/* ]] || node_is_down || import_image "$archive"
}

# Copy the shared libraries that the programs under these paths need from outside the layer.
copy_libraries() {
  local lib
  while read -r lib; do
    case $lib in
      */ld-linux*) cp -L "$lib" "$rootfs/usr${lib#/usr}" ;;
      *) cp -L "$lib" "$rootfs/usr/lib/" ;;
    esac
  done < <(
    find "$@" -type f \( -name '*.so*' -o -perm -u+x \) -exec ldd {} + 2>/dev/null |
      grep -oP '/\S+(?= \(0x)' | grep -vF "$rootfs/" | sort -u
  )
}

# Pods can't write bytecode, and without it every Python process starts slowly.
# Some packages ship files that are not meant to compile.
compile_bytecode() {
  "$python" -I -W ignore -m compileall -qq -j0 -s "$rootfs" -p / "$1" 2>/dev/null || true
}

# A merged-/usr tree with BusyBox for the everyday commands.
fill_busybox() {
  local dir applet
  mkdir -m 1777 "$rootfs/tmp"
  for dir in bin lib lib64; do ln -s "usr/$dir" "$rootfs/$dir"; done
  cp /bin/busybox "$rootfs/usr/bin/"
  for applet in $(/bin/busybox --list); do
    [[ $applet == busybox ]] || ln -s busybox "$rootfs/usr/bin/$applet"
  done
}

# The interpreter in /usr/local, a user, and the real bash, wget and openssl that Ray's pods call.
fill_python() {
  mkdir -p "$rootfs"/{usr/local/{bin,"lib/$pyver"},home/ray}
  cp "$(command -v bash)" "$(command -v wget)" /usr/bin/openssl "$rootfs/usr/bin/"
  cp "$python" "$rootfs/usr/local/bin/$pyver"
  tar -C "$stdlib" -c --exclude={./site-packages,./test,'./config-*',__pycache__} . |
    tar -C "$rootfs/usr/local/lib/$pyver" -x
  compile_bytecode "$rootfs/usr/local/lib"
  copy_libraries "$python" "$rootfs/usr/bin" "$stdlib/lib-dynload"

  printf '%s\n' root:x:0:0::/:/bin/bash ray:x:1000:100::/home/ray:/bin/bash >"$rootfs/etc/passwd"
  printf '%s\n' root:x:0: users:x:100: >"$rootfs/etc/group"
  echo 'hosts: files dns' >"$rootfs/etc/nsswitch.conf"
  # With RAY_USAGE_STATS_ENABLED=0, this stops Ray probing cloud metadata addresses.
  echo '{}' >"$rootfs/home/ray/ray_bootstrap_config.yaml"
  chown -R 1000:100 "$rootfs/home/ray"
}

# fill_venv PIP_ARGS...: install into /opt/venv, which runs on fill_python's interpreter.
fill_venv() {
  local venv=$rootfs/opt/venv name
  uv venv --python "$python" "$venv"
  uv pip install --python "$venv" --link-mode copy --constraints "$LOCK" "$@"
  for name in python python3 "$pyver"; do ln -sf "/usr/local/bin/$pyver" "$venv/bin/$name"; done
  echo "home = /usr/local/bin" >"$venv/pyvenv.cfg"
  find "$venv/bin" -type f -exec sed -i '1s|^#!.*/python.*|#!/opt/venv/bin/python|' {} +
  compile_bytecode "$venv/lib"
  copy_libraries "$venv/lib"
}

# What else a base image of Python has: the name `python`, certificates, and what wheels and venv count on.
fill_python_base() {
  mkdir -p "$rootfs/usr/local/bin"
  ln -s "$pyver" "$rootfs/usr/local/bin/python"
  install -Dm 644 /etc/ssl/certs/ca-certificates.crt "$rootfs/etc/ssl/certs/ca-certificates.crt"
  mkdir -p "$rootfs/usr/share"
  [[ $stdlib != /usr/lib/* ]] || cp -r /usr/share/python-wheels "$rootfs/usr/share/"
  cp -L /usr/lib/*-linux-gnu/lib{stdc++.so.6,gcc_s.so.1,dl.so.2,pthread.so.0,rt.so.1,util.so.1,resolv.so.2} "$rootfs/usr/lib/"
}

buildah() { command buildah --root "$STATE/buildah/root" --runroot "$STATE/buildah/run" --storage-driver vfs "$@"; }

# build_dockerfile ARCHIVE BASE_ARCHIVE. pip gets this machine's index and certificates.
build_dockerfile() {
  local file base settings=()
  for file in /etc/pip.conf /etc/ssl/certs/ca-certificates.crt; do
    [[ ! -f $file ]] || settings+=(--volume "$file:$file:ro")
  done
  rm -rf "$STATE/buildah"
  base=$(buildah pull --quiet "docker-archive:$2")
  buildah build --quiet --isolation chroot --pull-never --format docker "${settings[@]}" \
    --build-arg "BASE=$base" --tag "$GATEWAY_IMAGE" "$CHECKOUT" >/dev/null
  buildah push --quiet "$GATEWAY_IMAGE" "docker-archive:$1:$GATEWAY_IMAGE"
  rm -rf "$STATE/buildah"
  node_is_down || import_image "$1"
}

build_images() {
  local python stdlib pyver lock source base=$LAYERS/localhost_python_local.tar
  python=$(python3 -I -c 'import os, sys; print(os.path.realpath(sys.executable))')
  stdlib=$("$python" -I -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
  pyver=${stdlib##*/} # such as python3.11
  lock=$(<"$LOCK")
  source=$(find "$CHECKOUT"/{src,pyproject.toml,Dockerfile} -type f -not -name '*.pyc' -exec sha256sum {} + | sort)

  layer busybox "" fill_busybox
  layer python "$python" fill_python
  layer ray "$python $lock" fill_venv 'ray[default,serve]==2.61.0' pip
  layer python-base "$python" fill_python_base

  # Even with reports off, Ray sends one to say so; the URL keeps it in the pod.
  local settings='"User": "1000:100", "WorkingDir": "/home/ray", "Env": [
    "PATH=/opt/venv/bin:/usr/bin", "HOME=/home/ray", "LANG=C.UTF-8",
    "RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/"]'
  # The pause image doubles as a tiny test image: it has sh, wget and nslookup.
  image "$PAUSE_IMAGE" '{"Env": ["PATH=/usr/bin"], "Cmd": ["sleep", "2147483647"]}' busybox
  image "$RAY_IMAGE" "{$settings, \"Cmd\": [\"bash\"]}" busybox python ray
  IMAGES=$LAYERS image localhost/python:local '{"Env": ["PATH=/usr/local/bin:/usr/bin", "LANG=C.UTF-8"]}' \
    busybox python python-base
  local gateway=$IMAGES/localhost_raygate_local.tar
  refresh "$gateway" "$lock $source $(<"$base.inputs")" build_dockerfile "$gateway" "$base"
}

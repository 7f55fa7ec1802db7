#!/usr/bin/env bash
# Builds the images that the cluster runs, into .tools/cluster. It needs no registry: the base
# comes from debootstrap, and torch from pip. Every step is cached, so later runs take seconds.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../../.." && pwd)

missing=()
for program in buildah debootstrap gcc containerd runc ip iptables dnsmasq /usr/lib/cni/bridge; do
  command -v "$program" >/dev/null || missing+=("$program")
done
if ((EUID || ${#missing[@]})); then
  echo "The cluster needs root${missing[*]:+, and lacks ${missing[*]}}. As root, run:" >&2
  echo "  apt-get install --no-install-recommends buildah debootstrap gcc libc6-dev containerd runc \\" >&2
  echo "    containernetworking-plugins iproute2 iptables nftables dnsmasq-base" >&2
  exit 1
fi
# buildah's mounts end with this namespace.
[[ ${1:-} == --unshared ]] || exec unshare --mount "$0" --unshared

mkdir -p "$root/.tools/cluster"
cd -P "$root/.tools/cluster"
export BUILDAH_ISOLATION=chroot TMPDIR=$PWD
buildah() { command buildah --root "$PWD/layers" --runroot "$PWD/run" --storage-driver overlay "$@"; }
build() { # NAME FLAG... CONTEXT
  buildah build --quiet --layers --pull-never --tag "localhost/$1" "${@:2}" >/dev/null
}

if ! buildah inspect --type image localhost/debian:12 &>/dev/null; then
  echo "Making the base image, which takes some minutes"
  rm -rf debian
  debootstrap --variant=minbase --include=python3,python3-venv,python-is-python3,ca-certificates \
    bookworm debian >debootstrap.log
  rm -f debian/var/cache/apt/archives/*.deb
  # So that pip reaches the same index inside a build as outside.
  cp /etc/ssl/certs/ca-certificates.crt debian/etc/ssl/certs/
  [[ ! -e /etc/pip.conf ]] || cp /etc/pip.conf debian/etc/
  gcc -static -o debian/pause "$here/pause.c"
  build pause:1 --file "$here/Containerfile" --target pause debian
  build debian:12 --file "$here/Containerfile" --target debian debian
  rm -rf debian
fi

python=$root/.venv/bin/python
torch=$("$python" -c 'from importlib.metadata import version; print(version("torch").split("+")[0])')
if [[ ! -e wheels-$torch ]]; then
  "$python" -m pip download --quiet --dest wheels --python-version 3.11 --only-binary :all: "torch==$torch" numpy
  mv wheels "wheels-$torch"
fi

# The first stage gets a name too, or its cached layers would be pruned.
build rankwatch-build:test --build-arg BASE=localhost/debian:12 --target build "$root"
build rankwatch:test --build-arg BASE=localhost/debian:12 "$root"
build torch:test --file "$here/Containerfile" --target torch --build-arg "TORCH=$torch" \
  --volume "$PWD/wheels-$torch:/wheels:ro" "$here"
build training:test --file "$here/Containerfile" --target training "$here"

# containerd keeps its layers between runs. With a link to each, buildah writes only the new ones.
rm -rf new
mkdir -p new/blobs/sha256
blobs=$PWD/containerd/io.containerd.content.v1.content/blobs
[[ ! -d $blobs ]] || find "$blobs" -type f -size +1M -exec ln -st new/blobs/sha256 {} +
for image in pause:1 rankwatch:test torch:test training:test; do
  buildah push --quiet --disable-compression "localhost/$image" "oci:new:localhost/$image"
done
find new -type l -delete
buildah rmi --prune >/dev/null
echo "The images are ready after $SECONDS s"

#!/usr/bin/env bash
# Puts Helm, Kubernetes and a Prometheus that can discover pods into .tools/bin,
# unless all are on PATH. They come from conda-forge, and need no root.
set -euo pipefail
tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
PATH=$tools/bin:$PATH

programs=(helm kubectl etcd kube-apiserver kube-controller-manager kube-scheduler kubelet docker-compose)
packages=('kubernetes-helm=4' 'kubernetes-client=1.34' 'kubernetes-server=1.34' etcd 'prometheus>=2.34'
  docker-compose)

missing=()
for program in "${programs[@]}" prometheus-kubernetes; do
  command -v "$program" >/dev/null || missing+=("$program")
done
((${#missing[@]})) || exit 0

if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "Cannot fetch ${missing[*]} without micromamba, mamba or conda." >&2
  echo "Install one of those (https://mamba.readthedocs.io), or put the programs on PATH." >&2
  exit 1
fi

echo "Fetching Helm and Kubernetes into .tools/"
rm -rf "$tools/kubernetes" # what an interrupted run left
"$installer" create --yes --quiet --prefix "$tools/kubernetes" \
  --override-channels --channel conda-forge "${packages[@]}"
mkdir -p "$tools/bin"
for program in "${programs[@]}"; do
  ln -sf "../kubernetes/bin/$program" "$tools/bin/"
done
# Debian builds its Prometheus without Kubernetes discovery.
ln -sf ../kubernetes/bin/prometheus "$tools/bin/prometheus-kubernetes"

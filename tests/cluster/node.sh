#!/usr/bin/env bash
# containerd and a kubelet: node.sh DIRECTORY IMAGES NAME ADDRESS
# It is the first process of namespaces that node.py made, so its end ends every pod and mount.
set -euo pipefail
((BASHPID == 1)) || { echo "This changes mounts, so only node.py may start it." >&2; exit 2; }
cd "$1"
hostname "$3"
exec {lock}<"$2"
flock --nonblock $lock || { echo "Another cluster is using $2. Wait for it to end." >&2; exit 1; }

# Show only our own cgroups, so that the containers' are made below them.
umount --recursive /sys/fs/cgroup
mount -t tmpfs none /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  point=${controllers#name=}
  point=/sys/fs/cgroup/${point:-unified}
  mkdir "$point"
  if [[ $controllers ]]; then
    mount -t cgroup -o "${controllers/name=/none,name=}" none "$point"
  else
    mount -t cgroup2 none "$point"
  fi
done </proc/self/cgroup

for point in /run /var/log /var/lib; do mount -t tmpfs none $point; done
# These settings belong to the whole machine. The kubelet insists on writing six, and gets copies.
for point in /proc/sys/{fs,kernel,vm}; do mount --bind -o ro "$point" "$point"; done
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  cat "/proc/sys/$name" >"/run/${name//\//_}"
  mount --bind "/run/${name//\//_}" "/proc/sys/$name"
done
mount --make-rshared /

containerd --config containerd.toml --root "$2/containerd" &>containerd.log &
until ctr version &>/dev/null; do sleep 0.2; done
export CONTAINERD_NAMESPACE=k8s.io
# These names would keep every earlier build.
ctr images list --quiet 'name~=^sha256:' | xargs --no-run-if-empty ctr images remove
tar --create --directory "$2/new" . | ctr images import -
kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip "$4" --volume-plugin-dir /run/plugins &
wait -n

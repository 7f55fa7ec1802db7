#!/usr/bin/env bash
# Puts a Prometheus 3 server into .tools/bin as prometheus3, from Debian's unstable suite. Only
# slow tests use it.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
server=$scripts/../.tools/bin/prometheus3
[[ -x $server ]] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$scripts/unpack-debian.sh" sid prometheus "$work"
"$work/usr/bin/prometheus" --version | grep 'version 3\.'
install -D "$work/usr/bin/prometheus" "$server"

#!/usr/bin/env bash
# Puts Prometheus 3's promtool into .tools/bin as promtool3, so that the rules are tested on both
# major versions. It comes from Debian's unstable suite.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
tools=$scripts/../.tools
[[ -x $tools/bin/promtool3 ]] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if ! "$scripts/unpack-debian.sh" sid promtool "$work"; then
  echo "Get it from https://prometheus.io/download/ and put it on PATH as promtool3." >&2
  exit 1
fi
"$work/usr/bin/promtool" --version | grep 'version 3\.'
install -D "$work/usr/bin/promtool" "$tools/bin/promtool3"

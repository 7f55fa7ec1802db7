#!/usr/bin/env bash
# Puts VictoriaMetrics and vmalert into .tools/bin: Debian 12's 1.79 with the suffix -old, and
# those of Debian's unstable suite with -new.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
tools=$scripts/../.tools

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for choice in old:bookworm new:sid; do
  age=${choice%:*}
  [[ -x $tools/bin/vmalert-$age ]] && continue
  if ! "$scripts/unpack-debian.sh" "${choice#*:}" victoria-metrics "$work/$age"; then
    echo "Put VictoriaMetrics's programs on PATH as victoria-metrics-$age and vmalert-$age." >&2
    exit 1
  fi
  for program in victoria-metrics vmalert; do
    install -D "$work/$age/usr/bin/$program" "$tools/bin/$program-$age"
  done
done

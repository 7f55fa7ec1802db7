#!/usr/bin/env bash
# Puts Prometheus, promtool, Alertmanager and amtool into .tools/bin, unless they are on PATH.
# They come from the system's Debian or Ubuntu archive, and are unpacked without root.
set -euo pipefail
tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
PATH=$tools/bin:$PATH

have() { command -v "$1" >/dev/null; }
if have prometheus && have promtool && have amtool &&
  { have alertmanager || have prometheus-alertmanager; }; then
  exit 0
fi
if ! have apt-get; then
  echo "Cannot fetch Prometheus and Alertmanager without apt-get." >&2
  echo "Get them from https://prometheus.io/download/ and put them on PATH." >&2
  exit 1
fi

echo "Fetching Prometheus and Alertmanager into .tools/"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache" "$tools/bin" "$tools/root"
apt=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1
  -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3 -qq)
apt-get "${apt[@]}" update
# Prometheus's web pages link to these, and newer releases package promtool by itself.
mapfile -t extras < <(apt-cache "${apt[@]}" depends prometheus |
  awk '/(Depends|Recommends): (libjs-|fonts-|promtool)/ { print $2 }')
(cd "$work" && apt-get "${apt[@]}" download prometheus prometheus-alertmanager libjs-d3 "${extras[@]}")
for package in "$work"/*.deb; do dpkg-deb -x "$package" "$tools/root"; done

ln -sf ../root/usr/bin/{promtool,amtool} "$tools/bin/"
wrap() { # NAME PROGRAM [WORDS that lead it to what a system install has in /usr/share]
  printf '#!/bin/sh\nroot=$(dirname "$0")/../root\nexec "$root/usr/bin/%s" %s "$@"\n' \
    "$2" "${3:-}" >"$tools/bin/$1"
  chmod +x "$tools/bin/$1"
}
assets=
if "$tools/root/usr/bin/prometheus" --help 2>&1 | grep -- --web.local-assets >/dev/null; then
  assets='--web.local-assets="$root/usr/share/prometheus/web/"'
fi
wrap prometheus prometheus "$assets"
# Debian's Alertmanager has no flag for its templates. Their path becomes one of the same length
# that leads through a descriptor to the unpacked copy.
LC_ALL=C sed -i 's|/usr/share/prometheus/alertmanager|/dev/fd/9//prometheus/alertmanager|g' \
  "$tools/root/usr/bin/prometheus-alertmanager"
wrap alertmanager prometheus-alertmanager '9<"$root/usr/share"'

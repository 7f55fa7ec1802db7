#!/usr/bin/env bash
# Usage: unpack-debian.sh SUITE PACKAGE DIRECTORY
# Unpacks a package of any of Debian's suites, from the system's mirror and without root.
set -euo pipefail
suite=$1 package=$2 into=$3

keyring=/usr/share/keyrings/debian-archive-keyring.gpg
if ! command -v apt-get >/dev/null || [[ ! -e $keyring ]]; then
  echo "Cannot fetch $package without apt-get and debian-archive-keyring." >&2
  exit 1
fi
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$' || true)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache" "$work/none"
echo "deb [signed-by=$keyring] ${mirror:-http://deb.debian.org/debian} $suite main" >"$work/suite.list"
apt=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1
  -o "Dir::Etc::SourceList=$work/suite.list" -o "Dir::Etc::SourceParts=$work/none"
  -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3 -o Acquire::Languages=none -qq)
apt-get "${apt[@]}" update
(cd "$work" && apt-get "${apt[@]}" download "$package")
dpkg-deb -x "$work/$package"_*.deb "$into"

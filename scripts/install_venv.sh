#!/bin/sh
# Makes FOLDER a Python environment with REQUIREMENTS, unless it has them already.
set -eu
if [ $# -ne 2 ]; then
  echo "usage: $0 FOLDER REQUIREMENTS" >&2
  exit 2
fi

wanted=$(cd "$(dirname "$2")" && cat "$(basename "$2")" && sed -n 's/^-r //p' "$(basename "$2")" |
  xargs -r cat)
if [ "$wanted" != "$(cat "$1/requirements.txt" 2>/dev/null)" ]; then
  python3 -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check --no-cache-dir --no-compile -r "$2"
  echo "$wanted" >"$1/requirements.txt"
fi

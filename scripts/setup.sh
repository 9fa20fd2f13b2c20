# Sourced by the other scripts. Installs what they need into .venv, and activates it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# require PACKAGE COMMAND...: if COMMAND fails, installs Debian's or Ubuntu's PACKAGE.
require() {
  local package=$1 as_root=()
  shift
  "$@" >/dev/null 2>&1 && return
  if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalent of $package, then run this again." >&2
    exit 1
  fi
  echo "Installing $package" >&2
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$package" >&2
}

# install_plait EXTRAS: builds this checkout in build/cmake, and installs it with those extras. All
# the scripts share that folder, so each compiles only what has changed.
install_plait() {
  require g++ c++ --version
  require python3-venv python3 -c 'import ensurepip'
  require python3-dev python3 -c \
    'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
  [ -x "$root/.venv/bin/pip" ] || python3 -m venv "$root/.venv"
  source "$root/.venv/bin/activate"
  echo "Building plait. The first run also downloads PyTorch, which takes minutes." >&2
  # uv unpacks PyTorch's gigabytes on every core, where pip uses one.
  pip install --quiet uv >&2
  uv pip install --quiet scikit-build-core cmake ninja >&2
  uv pip install --quiet --no-build-isolation-package plait --reinstall-package plait \
    --config-settings-package plait:build-dir=build/cmake "$root[$1]" >&2
}

#!/bin/sh
# Installs the Debian 12 packages that are missing. "build" also covers the tests of C++.
set -eu

build="g++ cmake ninja-build ccache pkg-config libgrpc++-dev protobuf-compiler-grpc libprotobuf-dev
  protobuf-compiler libabsl-dev libdnnl-dev ocl-icd-opencl-dev libhwy-dev libcli11-dev
  nlohmann-json3-dev libxxhash-dev libre2-dev libucx-dev libgtest-dev libgmock-dev python3
  libonnx-testdata dpkg-dev file"
python="python3-dev python3-venv"
# The tests of clusters start these servers themselves, on loopback.
servers="slurmctld slurmd munge openssh-server"
clusters="$servers slurm-client openssh-client iproute2 util-linux openssl"
# llvm has the program that names the lines in a sanitizer's report.
sanitizers="clang libclang-rt-dev libomp-dev lld llvm"
case "${1:-}" in
  build) packages="$build" ;;
  test) packages="$build $python" ;;
  fuzz) packages="$build $sanitizers" ;;
  lint) packages="$build $clusters $python $sanitizers make git clang-format clang-tidy" ;;
  *)
    echo "usage: $0 build|test|fuzz|lint" >&2
    exit 2
    ;;
esac

if ! grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release; then
  echo "This is not Debian 12, so nothing is installed. If the build fails, install what matches:" >&2
  echo "  $packages" >&2
  exit 0
fi

set --
services=""
for package in $packages; do
  if ! dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
    grep -qx installed; then
    set -- "$@" "$package"
    case " $servers " in
      *" $package "*) services="$services $(echo "$package" | sed s/openssh-server/ssh/)" ;;
    esac
  fi
done
[ $# -gt 0 ] || exit 0

as_root=""
if [ "$(id -u)" -ne 0 ]; then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and so is sudo. As root, run: apt-get install $*" >&2
    exit 1
  fi
  as_root=sudo
fi
echo "Installing $*" >&2
$as_root apt-get update -qq

# Debian starts and enables a server as it installs it. Unless the machine has a policy of its own
# on that, one forbids the start while this runs.
policy=/usr/sbin/policy-rc.d
leave_services_off() {
  for service in $services; do
    [ ! -e "/etc/init.d/$service" ] || $as_root update-rc.d "$service" disable || true
  done
  $as_root rm -f $policy
}
if [ -n "$services" ] && [ ! -e $policy ]; then
  trap leave_services_off EXIT
  trap 'exit 1' HUP INT TERM
  printf '#!/bin/sh\nexit 101\n' | $as_root install -m 755 /dev/stdin $policy
fi
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"

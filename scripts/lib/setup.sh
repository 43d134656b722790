# shellcheck shell=bash
# Installs missing dependencies on Debian or Ubuntu. Sourced from the repository's root.

RUST_VERSION=1.100.0
JAVA_VERSION=25
LLVM_VERSION=22
PYTHON_VERSION=$(<.python-version)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/tailrace
VENV=$CACHE/venv
# For linting and fuzzing the extension. Greenplum 6's headers define `bool`, which C23 reserves.
C_FLAGS=(-std=gnu17 -D_GNU_SOURCE -fno-strict-aliasing -Wall -Wextra -Wno-unused-parameter)

print_step() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

has_command() { command -v "$1" >/dev/null; }

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    has_command sudo || die "sudo is not installed; run this as root, then try again: $*"
    sudo "$@"
  fi
}

java_is_usable() {
  [[ $(java -version 2>&1) =~ version\ \"([0-9]+) ]] && ((BASH_REMATCH[1] >= JAVA_VERSION))
}

# Checks for the program instead of the package, so that an installation from another source is accepted.
is_provided() {
  case $1 in
    build-essential) has_command cc && has_command c++ && has_command make ;;
    ca-certificates) [[ -s /etc/ssl/certs/ca-certificates.crt ]] ;;
    etcd-client) has_command etcdctl ;;
    etcd-server) has_command etcd ;;
    iproute2) has_command ip ;;
    libclang-rt-*-dev) compgen -G "/usr/lib/llvm-$LLVM_VERSION/lib/clang/*/lib/*/libclang_rt.fuzzer*" >/dev/null ;;
    libprotobuf-dev) [[ -e /usr/include/google/protobuf/descriptor.proto ]] ;;
    libssl-dev) [[ -e /usr/include/openssl/ssl.h ]] ;;
    libzookeeper-java) [[ -e /usr/share/java/zookeeper.jar ]] ;;
    llvm-*) has_command "llvm-symbolizer-$LLVM_VERSION" ;;
    mariadb-client-core) has_command my_print_defaults ;;
    mariadb-server-core) has_command mariadb-install-db ;;
    maven) has_command mvn ;;
    openjdk-*-jre-headless) java_is_usable ;;
    perl) perl -MFindBin -e 1 2>/dev/null ;;
    pgbouncer) has_command pgbouncer || [[ -x /usr/sbin/pgbouncer ]] ;;
    postgresql) compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null ;;
    protobuf-compiler) has_command protoc ;;
    time) [[ -x /usr/bin/time ]] ;;
    util-linux) has_command setpriv ;;
    zlib1g-dev) [[ -e /usr/include/zlib.h ]] ;;
    *) has_command "$1" ;;
  esac
}

install_packages() {
  local package missing=()
  for package; do
    is_provided "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  has_command apt-get || die "this is not Debian or Ubuntu; install the equivalents of: ${missing[*]}"
  print_step "Installing ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

rust_is_usable() {
  local version
  version=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) || return 1
  printf '%s\n' "$RUST_VERSION" "$version" | sort --check=quiet --version-sort &&
    cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

install_rust() {
  PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  rust_is_usable && return
  # Chosen for these scripts only: the user's default toolchain stays as it is.
  export RUSTUP_TOOLCHAIN=$RUST_VERSION
  RUSTUP_AUTO_INSTALL=0 rust_is_usable && return
  print_step "Installing Rust $RUST_VERSION"
  if ! has_command rustup; then
    install_packages curl
    curl --proto '=https' --tlsv1.2 -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none
  fi
  rustup toolchain install "$RUST_VERSION" --no-self-update --profile minimal --component clippy,rustfmt
}

install_python_packages() {
  if ! "$VENV/bin/python$PYTHON_VERSION" -c 'import pip' 2>/dev/null; then
    "python$PYTHON_VERSION" -m venv --clear "$VENV" || die "Python $PYTHON_VERSION is needed, with its venv module"
  fi
  if ! cmp -s tests/requirements.txt "$VENV/requirements.txt"; then
    print_step "Installing Python packages into $VENV"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
    cp tests/requirements.txt "$VENV/requirements.txt"
  fi
  export PATH=$VENV/bin:$PATH PYTHONPATH=$PWD/tests
}

# Sets the array SERVER_HEADERS to the include directories of Greenplum and Cloudberry. For a server that has none,
# reports that the step named by $1 is skipped.
find_server_headers() {
  local home directory
  SERVER_HEADERS=()
  for home in "${GPHOME:-/usr/local/greenplum-db}" "${CLOUDBERRY_HOME:-/usr/local/cloudberry-db}"; do
    if directory=$("$home/bin/pg_config" --includedir-server 2>/dev/null) && [[ -e $directory/postgres.h ]]; then
      SERVER_HEADERS+=("$directory")
    else
      print_step "Skipping $1 for $home: it has no server headers"
    fi
  done
}

# Installs the build dependencies, PostgreSQL, and the Debian packages given as arguments.
set_up() {
  install_packages build-essential ca-certificates libprotobuf-dev libssl-dev perl pkg-config postgresql \
    protobuf-compiler util-linux zlib1g-dev "$@"
  install_rust
  install_python_packages
}

# Installs Java and Maven for the Kafka broker. The test harness fetches its jars on first use.
set_up_for_kafka() {
  install_packages "openjdk-$JAVA_VERSION-jre-headless" maven
  java_is_usable || die "Java $JAVA_VERSION or newer is needed, but an older java comes first in PATH"
}

# The `-core` packages have the programs and no service.
set_up_for_mariadb() {
  install_packages mariadb-client-core mariadb-server-core
}

set_up_for_tests() {
  set_up curl etcd-client etcd-server iproute2 openssl pgbouncer time
  set_up_for_kafka
  set_up_for_mariadb
  install_packages libzookeeper-java
  # Ubuntu's Chromium is a snap, which a container cannot install. Without a browser, the page's tests are skipped.
  if grep -qsx ID=debian /etc/os-release; then install_packages chromium; fi
}

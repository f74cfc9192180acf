# shellcheck shell=sh
# Shared shell functions. Source this from the project root, declare the dependencies, then install them:
#
#     require_program nats-server nats-server nats-server
#     install_dependencies --no-dev

tools_directory="$PWD/.tools"
# Debian installs servers in /usr/sbin, which is only on root's PATH.
PATH="$PATH:$tools_directory/uv/bin:/usr/local/sbin:/usr/sbin"
export PATH

missing_packages=""

log_message() { printf '%s\n' "$*" >&2; }
exit_with_error() { log_message "$@"; exit 1; }
has_command() { command -v "$1" >/dev/null 2>&1; }
run_as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

require_package() { missing_packages="${missing_packages:+$missing_packages }$1"; }

# require_program PROGRAM APT_PACKAGE BREW_PACKAGE
require_program() {
    if has_command "$1"; then
        return
    elif has_command brew && ! has_command apt-get; then
        require_package "$3"
    else
        require_package "$2"
    fi
}

# install_dependencies UV_SYNC_OPTION...: list every missing dependency, then install them.
install_dependencies() {
    # --inexact, so that the demo does not remove what the tests installed.
    set -- --locked --inexact "$@"
    if ! has_command uv; then
        has_command python3 || exit_with_error "Missing: python3. shf needs Python 3.15 or later."
        # Debian packages this part of Python separately.
        python3 -c 'import ensurepip' 2>/dev/null || require_package python3-venv
        log_message "Missing: uv, to be installed in .tools/"
    fi
    is_synced=true
    if ! has_command uv || ! uv sync --check "$@" >/dev/null 2>&1; then
        is_synced=false
        log_message "Missing: the Python packages of uv.lock, to be installed in .venv/"
    fi
    if [ -n "$missing_packages" ]; then
        log_message "Missing: $missing_packages, to be installed by the system's package manager"
        # shellcheck disable=SC2086  # one argument per package
        install_packages $missing_packages
    fi
    has_command uv || install_uv
    $is_synced || uv sync "$@"
}

install_uv() {
    python3 -m venv --clear "$tools_directory/uv"
    "$tools_directory/uv/bin/python" -m pip install --quiet --disable-pip-version-check uv
}

install_packages() {
    if has_command apt-get; then
        install_with_apt "$@"
    elif has_command brew; then
        brew install "$@"
    else
        exit_with_error "Neither apt-get nor brew is installed. Install your system's packages for $*, then run this again."
    fi
}

# Debian starts a server when it is installed and at every boot. Only the executables are needed, so
# SYSTEMD_OFFLINE prevents the start, and the units that the installation enabled are disabled again.
install_with_apt() {
    [ "$(id -u)" = 0 ] || has_command sudo || exit_with_error "sudo is not installed. As root, run: apt-get install $*"
    enabled_before=$(list_enabled_units)
    run_as_root apt-get update -qq
    run_as_root env DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 \
        apt-get install -qq --yes --no-install-recommends "$@"
    for unit in $(list_enabled_units); do
        printf '%s\n' "$enabled_before" | grep -qxF "$unit" || run_as_root systemctl disable --now "$unit"
    done
}

list_enabled_units() {
    [ -d /run/systemd/system ] || return 0
    systemctl list-unit-files --state=enabled --no-legend | cut -d ' ' -f 1
}

# install_from_conda_forge NAME VERSION: into .tools/NAME/
install_from_conda_forge() {
    for record in "$tools_directory/$1/conda-meta/$1-$2"[.-]*.json; do
        [ -e "$record" ] && return
    done
    log_message "Missing: conda-forge's $1 $2, to be installed in .tools/$1/"
    has_command micromamba || exit_with_error "Installing $1 requires micromamba: https://mamba.readthedocs.io"
    micromamba create --quiet --yes --prefix "$tools_directory/$1" --override-channels -c conda-forge "$1=$2"
}

# One version everywhere, because deploy/kubernetes.yaml is compared with its output.
install_helm() {
    install_from_conda_forge kubernetes-helm 4.2 >&2
    PATH="$tools_directory/kubernetes-helm/bin:$PATH"
}

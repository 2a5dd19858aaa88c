# Build the virtual environments that scripts/demo, scripts/test and .ci/run use.
# Source it from the repository's root. It keeps to bash 3.2, which macOS ships.

# 3.14 comes last, since only the core has been tested on it.
PYTHONS='python3 python3.13 python3.12 python3.11 python3.10 python3.14'
TORCH_VERSION=2.13.0
TORCH_CPU_INDEX=${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}
# For tests/simulated_gpu. The second is the last whose autograd hides what it has saved.
SIMULATED_TORCH=${SIMULATED_TORCH:-2.11.0 2.9.1}
# Upper bounds only, since older Pythons get older releases.
JAX_VERSIONS='<0.11'
TENSORFLOW_VERSIONS='<2.23'
TRANSFORMERS_VERSIONS='<6'
JAX_LIBRARIES='brainstate<0.6 equinox<0.14 flax<0.13 optax<0.3'

fail() {
    echo "$*" >&2
    exit 2
}

find_python() {
    local candidate
    for candidate in ${PYTHON:-$PYTHONS}; do
        if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 15))' \
            2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    fail "Found no Python from 3.10 to 3.14. Install one, or set PYTHON to its path."
}

create() {
    local python
    VENV=$1
    if ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv "$VENV" ||
            fail "Cannot create $VENV. On Debian and Ubuntu, install python3-venv."
        echo '*' >"$VENV/.gitignore"
    fi
}

# prepare FOLDER COMMAND...: run COMMAND to fill FOLDER, unless nothing has changed since it last did.
prepare() {
    local wanted
    VENV=$1
    shift
    wanted=$({ echo "$PWD $*"; cat pyproject.toml scripts/environment.sh; } | cksum)
    if [ "$(cat "$VENV/.prepared" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    echo "Setting up $VENV" >&2
    create "$VENV"
    "$@" >&2
    echo "$wanted" >"$VENV/.prepared"
}

pip_install() {
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

installed_torch() {
    "$VENV/bin/python" -c 'from importlib.metadata import version; print(version("torch"))' \
        2>/dev/null
}

# On Linux, plain `torch` is a CUDA build of several gigabytes. No CUDA build can match "+cpu".
install_cpu_torch() {
    local build="torch==$TORCH_VERSION+cpu"
    if [ "$(uname -s)" = Darwin ]; then
        pip_install --no-deps "torch==$TORCH_VERSION" ||
            fail "Cannot install PyTorch $TORCH_VERSION. On macOS it needs Apple silicon."
    elif ! pip_install --no-deps "$build" 2>/dev/null; then
        pip_install --no-deps --retries 2 --index-url "$TORCH_CPU_INDEX" "$build" ||
            fail "Cannot get $build from pip's own sources or from $TORCH_CPU_INDEX, and will not" \
                "take the CUDA build instead. Set TORCH_CPU_INDEX to a mirror of that index, or" \
                "PIP_FIND_LINKS to a folder that holds the wheel."
    fi
}

# Without NVIDIA's libraries, which the simulated GPU stands in for. Elsewhere its tests skip.
install_simulated_gpu() {
    local version folder
    [ "$(uname -sm)" = "Linux x86_64" ] || return 0
    for version in $SIMULATED_TORCH; do
        folder=$VENV/simulated-gpu/$version
        [ -d "$folder/site-packages" ] && continue
        echo "Installing the CUDA build of PyTorch $version for the simulated GPU" >&2
        rm -rf "$folder"
        pip_install --no-deps --target "$folder/partial" "torch===$version"
        mv "$folder/partial" "$folder/site-packages"
    done
}

# For the tests of `attach`, which gets into it by other means than into older ones.
install_python_314() {
    [ -x "$VENV/python3.14/bin/python" ] ||
        micromamba create --yes --quiet --prefix "$PWD/$VENV/python3.14" --override-channels \
            --channel conda-forge python=3.14 >/dev/null
}

# Debian's package has promtool, which conda-forge's lacks. Unpacked, it needs no root and starts no
# service. Without it, the tests that need it skip.
fetch_prometheus() (
    command -v apt-get >/dev/null || exit 1
    bin="$PWD/$VENV/bin"
    work=$(mktemp -d) && cd "$work" || exit 1
    trap 'rm -rf "$work"' EXIT
    mkdir -p lists/partial
    own="-qq -o Dir::State::Lists=$work/lists -o Dir::Cache=$work -o APT::Sandbox::User=$(id -un)"
    # With package lists of its own, since an image often has none.
    apt-get $own update && apt-get $own download prometheus || exit 1
    # Newer releases of Debian package it apart.
    apt-get $own download promtool 2>/dev/null || true
    for package in *.deb; do dpkg-deb -x "$package" . || exit 1; done
    cp usr/bin/prometheus usr/bin/promtool "$bin"
)

# install_for_tests [FRAMEWORK]: that framework's GPU build, and the CPU builds of the others.
install_for_tests() {
    local jax=jax tensorflow=tensorflow
    # Elsewhere there is only one build, and it has no CUDA.
    if [ "$(uname -sm)" = "Linux x86_64" ]; then
        tensorflow=tensorflow-cpu
    fi
    case ${1:-} in
    torch) pip_install --no-deps "torch===$TORCH_VERSION" ;;
    jax) jax='jax[cuda12]' ;;
    tensorflow) tensorflow='tensorflow[and-cuda]' ;;
    esac
    # Most of what the frameworks ship is never imported, so it is compiled on first use.
    installed_torch >/dev/null || PIP_COMPILE=false install_cpu_torch
    # Naming the installed build brings its dependencies, and stops pip from trading it for another.
    pip_install --no-compile --editable '.[dev]' "torch==$(installed_torch)" "$jax$JAX_VERSIONS" \
        "$tensorflow$TENSORFLOW_VERSIONS" "transformers$TRANSFORMERS_VERSIONS" \
        $JAX_LIBRARIES
    [ -x "$VENV/bin/promtool" ] || fetch_prometheus || echo "Found no Prometheus for its tests."
}

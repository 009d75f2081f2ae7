#!/usr/bin/env bash
# Set everything up and run the tests. Arguments go to pytest.
source "$(dirname "$0")/environment.sh"
install_system_packages xvfb xauth
[ -n "${HISTO_TRANSCLIP_INSTALLED:-}" ] || install_plugin dev  # .ci/run has done it.
cd "$root"
if [ -z "${HISTO_TRANSCLIP_TEST_CACHE:-}" ]; then
    export HISTO_TRANSCLIP_TEST_CACHE="$(mktemp -d)"
    trap 'rm -rf "$HISTO_TRANSCLIP_TEST_CACHE"' EXIT
fi
OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"

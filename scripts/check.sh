#!/usr/bin/env bash
# Every check that runs no test. It needs the `dev` extra in the active environment.
set -euo pipefail
cd "$(dirname "$0")/.."
ruff check .
ruff format --check .
mypy
lint-imports
npe2 validate src/napari_histo_transclip/napari.yaml
mkdocs build --strict --quiet

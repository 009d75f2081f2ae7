#!/usr/bin/env bash
# Set everything up and run the demo. Arguments go to `histo-transclip demo`.
source "$(dirname "$0")/environment.sh"
[ -z "${DISPLAY:-}${WAYLAND_DISPLAY:-}" ] || install_system_packages
install_plugin all
exec histo-transclip demo "$@"

#!/usr/bin/env bash
# Install the wheels that lie beside this script, and start `labkit verify --gpu` with this script's arguments.
# It needs no network, and changes nothing outside its own folder. PYTHON names the Python that has torch.
# Started in a clone of the course, it runs the clone's labkit, and so can test the labs' scripts too.
set -euo pipefail
kit="$(cd "$(dirname "$0")" && pwd)"
python="${PYTHON:-python3}"

"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12) and "These wheels are for Python 3.12: set PYTHON.")'
if [ ! -e "$kit/site/installed" ]; then
    "$python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
        --no-index --no-deps --upgrade --target "$kit/site" "$kit"/wheels/*.whl
    touch "$kit/site/installed"
fi
export PYTHONPATH="$kit/site${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" -m labkit verify --gpu "$@"

#!/bin/sh
# Install this clone into .venv, on the Python that .python-version names. uv fetches that Python
# if the machine lacks it. Running this again keeps what is installed.
#
# Usage: [VENV=folder] ./install.sh [extra,extra [options of `uv pip install`]]
set -eu
cd "$(dirname "$0")"
venv=${VENV:-.venv}
package=".${1:+[$1]}"
[ $# -eq 0 ] || shift

uv=.venv-uv/bin/uv
if [ ! -x $uv ]; then
    # From outside the clone: in it, pyenv's python3 fails unless pyenv has that Python.
    (cd / && python3 -m venv "$OLDPWD/.venv-uv")
    .venv-uv/bin/python -m pip install --quiet uv
fi
$uv venv --quiet --allow-existing --seed "$venv"
$uv pip install --python "$venv" --editable "$package" "$@"

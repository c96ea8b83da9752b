# Sourced by the other scripts: makes .venv from the pinned versions, and puts it on the PATH.
# `install GROUP` installs requirements/GROUP.txt, unless that is already done.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

install() {
    local stamp=".venv/installed-$1" wanted
    wanted=$(cat pyproject.toml requirements/*.txt | cksum)
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    echo "Installing requirements/$1.txt into .venv (once)" >&2
    python -m pip install --quiet -c requirements/pins.txt -r "requirements/$1.txt" >&2
    echo "$wanted" >"$stamp"
}

if [[ ! -x .venv/bin/pip ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "mlindex needs Python 3.11 or later. Set PYTHON to one." >&2
        exit 1
    }
    "${PYTHON:-python3}" -m venv .venv
fi
export PATH="$PWD/.venv/bin:$PATH"

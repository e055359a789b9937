# Sourced by the scripts that install shmres away from the checkout, and try it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# A copy of the sources, with nothing that was built. It is not importable from here.
mkdir source
git -C "$checkout" ls-files -z --cached --others --exclude-standard |
    tar -C "$checkout" --null --files-from - --ignore-failed-read -c | tar -C source -x

# install PYTHON ARGUMENTS FOR PIP...: makes venv/ anew.
install() {
    "$1" -m venv --clear venv
    venv/bin/python -m pip install --quiet --disable-pip-version-check --no-cache-dir "${@:2}"
}

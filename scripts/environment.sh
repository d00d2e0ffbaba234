# Set-up that the scripts share. Source it: it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "$0: $*" >&2
  exit 2
}

# use_venv [TORCH_VERSION [REQUIREMENTS_FILE]]
# Activates a venv that holds the pinned requirements and this checkout, first making it if it is out of date.
use_venv() {
  local torch=${1:-} extra=${2:-} venv=$PWD/.venv requirements stamp
  requirements=$(cat requirements-dev.txt ${extra:+"$extra"})
  if [[ -n $torch ]]; then
    venv+=-torch$torch
    requirements=$(sed "s/^torch==.*/torch==$torch/" <<<"$requirements")
    # For the comparison with fvcore. It does not import beside the pinned torch.
    [[ $torch != 2.14.1 ]] || requirements+=$'\ntorchvision==0.29.1'
  fi
  stamp=$venv/.installed-$(cat pyproject.toml setup.py - <<<"$PWD $requirements" | sha256sum | cut -c-16)
  if [[ ! -e $stamp ]]; then
    echo "Installing the development requirements into $venv" >&2
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "python3 must be 3.10 or newer"
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    echo "$requirements" >"$venv/requirements.txt"
    "$venv/bin/python" -m pip install --quiet --requirement "$venv/requirements.txt" --editable .
    touch "$stamp"
  fi
  export PATH=$venv/bin:$PATH
  python=$venv/bin/python
}

# use_interpreter PYTHON
# Makes this checkout and its entry points visible to PYTHON, without installing or downloading anything.
use_interpreter() {
  python=$1
  "$python" -c 'import setuptools; setuptools.setup()' --quiet egg_info
  export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
}

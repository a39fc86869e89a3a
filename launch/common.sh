# Sourced by the other scripts, which pass their arguments on to every run.
#   PYTHON  the interpreter (default: the checkout's .venv)
#   RUNS    where the workdirs go (default: runs, or runs/small)
#   GLGE    a folder with NAME/{train,dev,test}.{src,tgt} for xsum, msnews, squad and msqg (default: data)
#   SMALL   set it to use the :small presets
set -euo pipefail
PYTHON=${PYTHON:-$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python}
RUNS=${RUNS:-runs${SMALL:+/small}}
GLGE=${GLGE:-data}
SIZE=${SMALL:+,small}

jaxdiff() { "$PYTHON" -m jaxdiff.main "$@"; }

# glge DATASET METHOD RUN [FLAG...]: Asada and Miwa's recipe, on their splits.
glge() {
  local data=$GLGE/$1 grouped=false
  if [[ $1 == squad || $1 == msqg ]]; then
    grouped=true
  fi
  jaxdiff --config="configs/$1.py:$2,paper$SIZE" --workdir="$RUNS/$3" --config.eval.glge=$grouped \
    --config.data.train="$data/train.src" --config.data.eval="$data/dev.src" --config.data.test="$data/test.src" "${@:4}"
}

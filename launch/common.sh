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

# glge DATASET METHOD RUN [FLAG...]: Asada and Miwa's splits, and their settings where a config departs from them.
glge() {
  local data=$GLGE/$1 theirs=(--config.data.max_target_len=128 --config.model.attention_dropout=0.1)
  if [[ $1 == squad || $1 == msqg ]]; then
    theirs+=(--config.eval.glge=true)
  fi
  if [[ $2 == two_step ]]; then
    theirs+=(--config.method.{own_prediction=linear,shifted=false,final_mask_rate=0.005,replace_probability=0.1})
    theirs+=(--config.sample.sampler=ddim ${SMALL:+--config.sample.steps=20})
  fi
  jaxdiff --config="configs/$1.py:$2$SIZE" --workdir="$RUNS/$3" "${theirs[@]}" \
    --config.data.train="$data/train.src" --config.data.eval="$data/dev.src" --config.data.test="$data/test.src" "${@:4}"
}

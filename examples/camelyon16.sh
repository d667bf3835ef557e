#!/usr/bin/env bash
# NcIEMIL on CAMELYON16 under the paper's protocol. It has not been run on CAMELYON16.
#
#     examples/camelyon16.sh DATA FOLDS
#
# DATA holds the challenge's slides (normal_001.tif, tumor_001.tif, test_001.tif, ...) and the test set's
# reference.csv, in any folders. FOLDS holds the five fold files published with the paper: each trains on 216
# slides, validates on 54, and is scored on the 129 official test slides.
set -euo pipefail
data=${1:?name the folder of CAMELYON16} folds=${2:?name the folder of fold files}
k=${K:-512}

{
    echo slide,label,split
    find -L "$data" \( -name 'normal_*.tif' -o -name 'tumor_*.tif' \) ! -name '*_mask*' |
        sed -E 's|.*/((normal\|tumor)_[0-9]+)\.tif$|\1,\2,train|'
    find -L "$data" -name reference.csv -exec awk -F, '{print $1 "," tolower($2) ",test"}' {} +
} >labels.csv

# 256 px at 20x. One slide that fails stops the script here, so that none is left out unnoticed.
find -L "$data" -name '*_[0-9][0-9][0-9].tif' | wsimil tile - --mpp 0.5 --size 256 | wsimil embed - ${ENCODER:+--encoder "$ENCODER"} >/dev/null

# Every epoch of every fold scores all of its training tiles. To afford that, pass e.g. --set scored_tiles=1024.
wsimil select --splits "$folds" --k "$k" --finetune --recipe paper "${@:3}" >/dev/null
wsimil fit ncie --recipe paper --name paper

# The paper reports the five folds' mean and deviation on the test set: accuracy 86.05, AUC 89.68, F1 85.26.
wsimil evaluate paper --table runs

#!/usr/local/bin/bash
# Spark's resource discovery script, with gpuload in the place of nvidia-smi.
set -eu
cards=$(gpuload --list)
[[ $cards != "cards: none" ]]
echo "{\"name\": \"gpu\", \"addresses\": [\"${cards#cards: }\"]}"

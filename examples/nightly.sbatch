#!/bin/sh
# Submit with `sbatch nightly.sbatch`, or list it in scrontab. epiduck stays within the requested cores and memory.
#SBATCH --job-name=epiduck-nightly
#SBATCH --dependency=singleton
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=02:00:00
exec /srv/epiduck/venv/bin/epiduck run /srv/epiduck/nightly.toml

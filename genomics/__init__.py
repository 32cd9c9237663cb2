"""The domain's nouns, each defined once: assays, matrices, chromosomes, builds, sex, tissue and scales."""

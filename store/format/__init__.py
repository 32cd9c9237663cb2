"""The on-disk format: manifests, transactions, locks and Parquet parts."""

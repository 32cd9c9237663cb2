"""The beta-binomial test of sequenced methylation."""

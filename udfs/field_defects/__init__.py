"""Methylation field defects (Gao et al. 2018)."""

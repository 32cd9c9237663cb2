"""Hypothesis tests of groups, pairs and contingency tables."""

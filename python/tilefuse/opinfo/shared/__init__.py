"""Sizes, formulas and flop counts that several ops have in common."""

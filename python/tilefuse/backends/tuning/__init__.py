"""Chooses a GPU op's design (algorithm) and launch settings, by `tilefuse tune` or by a cost model."""

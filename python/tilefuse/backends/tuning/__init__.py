"""Which design and launch settings an op uses on a GPU: those of `tilefuse tune`, or a cost model's."""

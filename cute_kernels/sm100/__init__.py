"""Blackwell: TMA loads, tcgen05 MMAs and accumulators in TMEM. Start reading at `kernel`."""

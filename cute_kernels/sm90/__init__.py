"""Hopper: TMA loads and WGMMA. Start reading at `kernel`."""

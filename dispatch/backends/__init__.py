"""One adapter per kernel backend. `base.Backend` is the interface, `registry` the list."""

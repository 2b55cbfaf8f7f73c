"""One adapter per kernel family. `base.Family` is the interface, `registry` the list."""

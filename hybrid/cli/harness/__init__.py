"""Planning, compiling, checking and timing listed shapes: what the commands and bench/ share."""

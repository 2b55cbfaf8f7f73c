"""Turning a kernel's config into code that this process can launch."""

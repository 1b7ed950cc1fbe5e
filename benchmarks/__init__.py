"""Speed and memory, beside USB. See docs/performance.md."""

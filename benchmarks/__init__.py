"""Speed, memory and size, as ratios within one run. See docs/performance.md."""
